# Sourced by tests/run and .ci/run, from the repository's root.

export PATH="$PWD/.tools/bin:$PATH:/usr/sbin" # Debian keeps nft off a user's PATH
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes

fail() {
  echo "tests/run: $*" >&2
  exit 1
}

# need_program COMMAND [DEBIAN PACKAGE] [CONDA-FORGE PACKAGE] [HOMEBREW FORMULA]
# A package of "-" means that there is none to use.
need_program() {
  command -v "$1" >/dev/null && return
  echo "Installing $1"
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  if [ "${2:-}" != - ] && command -v apt-get >/dev/null && command -v "${as_root[0]:-true}" >/dev/null; then
    { "${as_root[@]}" apt-get update -qq &&
      "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
        ${APT_OPTIONS:-} "${2:-$1}"; } >/dev/null || true
  fi
  command -v "$1" >/dev/null || need_conda_package "$1" "${3:-$1}"
  if ! command -v "$1" >/dev/null && command -v brew >/dev/null; then
    brew install "${4:-${1%-server}}"
  fi
  command -v "$1" >/dev/null || fail "could not install $1; put it on PATH and run this again"
}

# need_conda_package COMMAND PACKAGE
need_conda_package() {
  [ "$2" != - ] && command -v micromamba >/dev/null || return 0
  micromamba create -q -y -p "$PWD/.tools/$1" -c conda-forge "$2" >/dev/null || return 0
  mkdir -p .tools/bin
  ln -sf "$PWD/.tools/$1/bin/$1" ".tools/bin/$1"
}

# For the console's tests. Playwright finds Chrome by itself.
has_chrome() {
  command -v google-chrome >/dev/null || [ -d "/Applications/Google Chrome.app" ]
}

need_browser() {
  has_chrome || APT_OPTIONS=--no-install-recommends need_program chromium chromium - google-chrome
}

# find_python MINOR...: prints the first of these Python 3 versions that is installed.
find_python() {
  local minor candidate
  for minor in "$@"; do
    for candidate in "$(pyenv root 2>/dev/null)"/versions/3."$minor".*/bin/python "python3.$minor" python3; do
      if "$candidate" -c "import sys, ensurepip; assert sys.version_info[:2] == (3, $minor)" 2>/dev/null; then
        "$candidate" -c "import sys; print(sys.executable)"
        return
      fi
    done
  done
  return 1
}

# need_python MINOR...: like find_python, but installs the first one if there is none.
need_python() {
  find_python "$@" && return
  need_conda_package "python3.$1" "python=3.$1" >&2
  find_python "$1" && return
  if command -v uv >/dev/null; then
    uv python install "3.$1" >&2 && uv python find "3.$1" && return
  fi
  fail "needs Python 3.$1 with its venv module"
}

need_environment() {
  local wanted python
  wanted="$PWD $(cat requirements.lock pyproject.toml | cksum)"
  [ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ] && return
  python=$(need_python 12 13 14)
  echo "Making .venv with $python"
  "$python" -m venv --clear .venv
  # uv takes a tenth of the time, but does not read pip's settings.
  .venv/bin/python -m pip install -q uv
  .venv/bin/uv pip install -q --python .venv -r requirements.lock -e . ||
    .venv/bin/python -m pip install -q --no-compile -r requirements.lock -e .
  echo "$wanted" >.venv/installed
}

# Agent frameworks get an environment of their own, as an agent has: their pins are not Checkvalve's.
need_frameworks() {
  local wanted venv=tests/frameworks/.venv lock=tests/frameworks/requirements.lock
  wanted="$PWD $(.venv/bin/python -V) $(cksum <$lock)"
  [ "$(cat $venv/installed 2>/dev/null)" = "$wanted" ] && return
  echo "Making $venv"
  .venv/bin/python -m venv --clear --without-pip $venv
  .venv/bin/uv pip install -q --python $venv -r $lock ||
    .venv/bin/python -m pip --python $venv/bin/python install -q --no-compile -r $lock
  echo "$wanted" >$venv/installed
}

node_is_recent() {
  node -e 'const [a, b] = process.versions.node.split("."); process.exit(a > 20 || b >= 19 && a == 20 ? 0 : 1)'
}

need_node_modules() {
  if ! node_is_recent; then # as Debian 12's is not
    need_conda_package node nodejs
    hash -r
    node_is_recent || fail "needs Node 20.19 or later; put it on PATH and run this again"
  fi
  local wanted
  wanted=$(cat tests/node/package.json tests/node/package-lock.json | cksum)
  [ "$(cat tests/node/node_modules/.installed 2>/dev/null)" = "$wanted" ] && return
  echo "Installing tests/node/node_modules"
  (cd tests/node && npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error >/dev/null)
  echo "$wanted" >tests/node/node_modules/.installed
}
