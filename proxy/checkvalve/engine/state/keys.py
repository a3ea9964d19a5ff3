"""The names in the store. They are part of its format."""

from checkvalve.core.ids import digest
from checkvalve.core.verdicts import MachineId, Ref

DUE = "due"  # index: calls, by the time at which recovery must look at them
QUEUE = "queue"  # index: calls that wait for a person, by age
RUNS = "runs"  # index: runs, by minus the time of their last call
FROZEN = "frozen"  # index: frozen runs
STATES = "states"  # index: every `WORKFLOW STATE` that a machine has been in
DEADLINES = "deadlines"  # index: machines, by when their state's time is up
OVERDUE = "overdue"  # index: machines past a deadline that leads nowhere
ROLLBACKS = "rollbacks"  # index: runs that are being rolled back, by when to take that over


def call(call_id: str) -> str:
    return f"call:{call_id}"


def request(call_id: str) -> str:
    return f"request:{call_id}"


def link(call_id: str) -> str:
    """What caused a call that has been sent, for as long as its outcome is open."""
    return f"link:{call_id}"


def reply(call_id: str) -> str:
    return f"reply:{call_id}"


def moves(call_id: str) -> str:
    """The beliefs that an unknown call gives its run, should it prove applied."""
    return f"moves:{call_id}"


def delivery(call_id: str, run: str = "") -> str:
    """When the reply first reached any agent; with a run, when it first reached that other run."""
    return f"told:{call_id}:{run}"


def open_call(fingerprint: str) -> str:
    return f"open:{fingerprint}"


def last_applied(fingerprint_or_intent: str) -> str:
    return f"done:{fingerprint_or_intent}"


def client_key(name: str) -> str:
    return f"key:{name}"


def lock(name: str) -> str:
    return f"lock:{name}"


def waiters(name: str) -> str:
    """An index of the calls that wait for a lock, the latest arrival first."""
    return f"waiters:{name}"


def passed(call_id: str) -> str:
    """A later write to the same resource was sent while this call was stalled."""
    return f"passed:{call_id}"


def had_waiters(name: str) -> str:
    """Where this is absent, nobody waits for that lock, and the index need not be asked."""
    return f"waited:{name}"


def machine_name(machine: MachineId) -> str:
    return digest("machine", *machine)[:24]


def resource_name(ref: Ref) -> str:
    return digest(ref.api, ref.resource, ref.params)


def last_write(name: str) -> str:
    """The time, in microseconds, of the last write by a run or to a path or resource."""
    return f"wrote:{name}"


def belief(name: str) -> str:
    return f"belief:{name}"


def item_owner(read_back: str, item: str) -> str:
    """Per read-back, as ids are often unique only within one parent."""
    return f"owner:{read_back}:{item}"


def unowned_item(read_back: str) -> str:
    """The time, in microseconds, at which a call was last applied with no word of what it made."""
    return f"unowned:{read_back}"


def assigned_run(name: str) -> str:
    """The run of an agent that names none."""
    return f"seat:{name}"


def advice(run: str) -> str:
    """That the run seems to hold many customers' work."""
    return f"advice:{run}"


def descendants(run: str) -> str:
    """An index of the runs below this one, at any depth."""
    return f"below:{run}"


def run_count(run: str, what: str) -> str:
    return f"count:{what}:{run}"


def pending(call_id: str) -> str:
    """The steps and memory that follow if a call is applied."""
    return f"pending:{call_id}"


def counter(name: str) -> str:
    return f"counter:{name}"


def blind_writes(run: str) -> str:
    """The run's writes since it last read a resource."""
    return f"blind:{run}"


def machine(name: str) -> str:
    return f"machine:{name}"


def in_state(workflow: str, state: str) -> str:
    """An index of machines."""
    return f"state:{workflow}:{state}"


def frozen(run: str) -> str:
    return f"frozen:{run}"


def rollback(run: str) -> str:
    """There while the run is being rolled back."""
    return f"rollback:{run}"


def undo(call_id: str) -> str:
    """What is needed to take an applied call back."""
    return f"undo:{call_id}"


def loop(run: str) -> str:
    return f"loop:{run}"


def labels(run: str) -> str:
    return f"labels:{run}"


def memory(run: str, name: str) -> str:
    return f"memory:{run}:{name}"


def model(run: str) -> str:
    return f"model:{run}"


def unapproved_model(run: str) -> str:
    return f"unapproved:{run}"


def unapproved_below(run: str) -> str:
    """A conversation of this run had such a model, and a call that is not linked may be its."""
    return f"unapproved-below:{run}"


def issued_token(name: str) -> str:
    """The account that the upstream gave a token for. The name is a keyed digest of the token."""
    return f"issued:{name}"


def accepted(credential: str) -> str:
    """The upstream has let this credential write, or read a resource."""
    return f"accepted:{credential}"


def lookalikes(name: str) -> str:
    """The calls of one run or account that are equal but for their credentials."""
    return f"alike:{name}"


def callers_belief(name: str) -> str:
    """What a run last saw under any credential."""
    return belief(f"any:{name}")


def task(name: str) -> str:
    """The call that an MCP task carries out."""
    return f"task:{name}"


def task_handle(call_id: str) -> str:
    return f"handle:{call_id}"


def awaited(call_id: str) -> str:
    """Until when the reply to a resend is waited for."""
    return f"awaited:{call_id}"


def holds(agent: str) -> str:
    """An index of an agent's open calls that were held, by their size."""
    return f"holds:{agent}"
