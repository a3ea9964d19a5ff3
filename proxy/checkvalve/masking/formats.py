"""The secrets that can be told by their own shape, whatever they are called.

Each pattern must suit both RE2 and `re`, so it has no look-around. It must also end soon after it
stops matching, or take all that it has read: that is what keeps a scan linear.
"""

_BREAK = r"(?:\s|\\[nr]){1,40}"  # also inside a string of JSON or code
_LINE = r"[A-Za-z0-9+/=]"
_PEM_FIELD = r"(?:Proc-Type|DEK-Info|Version|Comment): [\w ,.:/()-]{1,80}"
_KEY_LABEL = r"(?:[A-Z0-9]{2,10} )?PRIVATE KEY(?: BLOCK)?-----"

CARD = "card-number"
FORMATS = {
    "anthropic-key": r"sk-ant-[a-z]{2,8}[0-9]{2}-[\w-]{20,}",
    "aws-key": r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    # The secret half of the pair has no shape of its own, so its name must stand before it.
    "aws-secret": (
        r"""(?i:(?:aws_?)?secret_?access_?key)[\\"' ]{0,4}[=:\0][\\"' ]{0,4}[A-Za-z0-9+/]{40}"""
    ),
    "azure-key": r"(?:AccountKey|SharedAccessKey)=[A-Za-z0-9+/]{43,86}={1,2}",
    "digitalocean-token": r"do[opr]_v1_[a-f0-9]{64}",
    "github-token": r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,}",
    "gitlab-token": r"gl(?:pat|ptt|rt|dt)-[\w-]{20,}",
    "google-key": r"AIza[\w-]{35}|GOCSPX-[\w-]{28}|ya29\.[\w-]{40,}",
    "huggingface-token": r"hf_[A-Za-z0-9]{34}",
    "jwt": r"eyJ[\w-]{10,400}\.eyJ[\w-]{10,}(?:\.[\w-]*)?",
    "npm-token": r"npm_[A-Za-z0-9]{36}",
    "openai-key": r"sk-(?:proj|svcacct|admin)-[\w-]{40,}|sk-[A-Za-z0-9]{48}",
    # Only long lines count as the key, so that no command can hide from a reviewer inside one.
    "private-key": (
        rf"-----BEGIN {_KEY_LABEL}(?:{_BREAK}{_PEM_FIELD}){{0,3}}(?:{_BREAK})?{_LINE}{{16,}}"
        rf"(?:{_BREAK}{_LINE}{{16,}})*"
        rf"(?:(?:{_BREAK}{_LINE}{{1,15}}){{0,2}}(?:{_BREAK})?-----END {_KEY_LABEL})?"
    ),
    "pypi-token": r"pypi-AgE[\w-]{50,}",
    "sendgrid-key": r"SG\.[\w-]{22}\.[\w-]{43}",
    "shopify-token": r"shp(?:at|ca|pa|ss)_[a-fA-F0-9]{32}",
    "slack-token": (
        r"(?:xox[abeprs]|xapp)-[0-9]{1,15}-[A-Za-z0-9-]{10,}"
        r"|hooks\.slack\.com/services/T\w{6,14}/B\w{6,14}/\w{20,}"
    ),
    "stripe-key": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{32,}",
    CARD: (r"[2-6][0-9]{3}(?:[0-9]{10,12}|(?:[ -][0-9]{4}){3}|[ -][0-9]{6}[ -][0-9]{4,5})"),
}
SHORTEST = 14  # a card number

# By a card number's length, the ranges that its first four digits can be in.
_ISSUERS = {
    14: [(3000, 3059), (3600, 3699), (3800, 3899)],
    15: [(3400, 3499), (3700, 3799)],
    16: [
        *((2221, 2720), (3528, 3589), (4000, 4999), (5100, 5599)),
        *((6011, 6011), (6200, 6299), (6440, 6599)),
    ],
}


def is_card_number(text: str) -> bool:
    """It has an issuer's prefix and length, and Luhn's check digit."""
    digits = text.replace(" ", "").replace("-", "")
    if not any(low <= int(digits[:4]) <= high for low, high in _ISSUERS[len(digits)]):
        return False
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0
