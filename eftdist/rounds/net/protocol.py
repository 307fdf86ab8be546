"""Every message between a coordinator and its callers. They are plain data: msgpack, checked against these types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from eftdist.rounds.budget import Budget, Ending
from eftdist.rounds.messages import Decision, Seat
from eftdist.rounds.schedule import Schedule

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]  # which is neither NaN nor infinite
Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Token = Annotated[str, Meta(pattern="^[0-9a-z-]{1,80}$")]  # which is safe as a file's name
UNNAMED = "unnamed"
DATA_CHUNK_BYTES = 2**18
NOT_FINITE = 1e18  # stands for such a loss in a message


class StageName(Struct, frozen=True):
    """Says which run a folder or a node belongs to."""

    project: Token
    number: Positive
    id: Token

    @classmethod
    def unnamed(cls) -> "StageName":
        """A run that began before runs had names, or with no coordinator, is known by its settings alone."""
        return cls(UNNAMED, 1, UNNAMED)


class Parameter(Struct):
    """Where one of the model's tensors lies among the blocks of the shared weights."""

    name: str
    shape: list[Count]
    first_block: Count


class FirstWeights(Struct):
    """How a coordinator can get the weights of step 0 by itself, so that no node has to upload them."""

    checksums: list[int]  # by fragment
    seed: int | None = None
    std: float = 0.0  # of the matrices that the seed draws
    hub_id: str | None = None
    init: str | None = None


class SharedFile(Struct):
    """A file of a local corpus that goes through the coordinator."""

    source: int  # its place among the --data, or −1 for --val-data
    path: str  # relative, and beginning with the name of the source's file or folder
    hash: Digest
    size: Count


class Mending(Struct):
    """Why the coordinator began a stage by itself, with the recipe of the stage before."""

    attempt: Positive  # counts the tries since the run last got past the step at which it had failed
    rate_factor: Amount  # on every learning rate of the recipe
    cause: str
    data_place: bytes | None  # where the failed stage last stood in its data. The new stage takes the rows after it


class Run(Struct, kw_only=True):
    """All that a coordinator needs to know of one stage. The first node gives it, or the owner for a later stage."""

    parameters: list[Parameter]  # in the model's own order
    blocks: Positive
    precision: str = "fp32"  # to which the first weights are rounded
    first_weights: FirstWeights | None = None
    weights_id: str = ""  # stands for the first weights, where the settings do not fix them
    own_pace: bool = False  # the nodes run their owners' own scripts, each with its own data, batch and speed

    first_step: Count = 0  # the stage goes on after this step
    steps: Positive  # the last step. Under a budget, the greatest that it may be
    warmup_end: Count = 0  # the last step of the warm-up
    decay_from: Count | None = None  # the last step at the peak rate, if the schedule holds that rate
    budget: Budget | None = None
    batch_size: Positive  # rows in a step, over all nodes
    seq_len: Positive  # tokens in a row
    tokens_a_target: Amount = 1.0  # messages count only the tokens that are predicted

    fragments: Positive
    cycle: tuple[Count, ...] = ()  # the order of the fragments' turns, unless they simply follow one another
    sync_every: Positive | None = None  # None leaves a round's length to the nodes, or as the stage before had it
    follows_link: bool = False  # the coordinator keeps fitting that length to the links
    outer_lr: Amount | None = None  # None follows the number of nodes
    outer_beta: Amount = 0.0

    mends_itself: bool = False  # after a blow-up, the coordinator goes back to its last good snapshot
    went_back_from: Count | None = None  # the step that the project had reached, if this stage begins before it
    mending: Mending | None = None

    # The coordinator only compares, stores or passes on the rest.
    recipe: bytes = b""  # what a newcomer needs to set itself up. `member.recipe` packs that of `eftdist pretrain`
    must_match: dict[str, Any] = {}  # settings and fingerprints, by name
    data_id: str = ""  # the losses of two stages can be compared if this is equal
    about: dict[str, Any] = {}  # for the model's card
    shared_files: list[SharedFile] = []
    is_draft: bool = False  # the owner wrote it without the data, so the stage's first node completes it

    def __post_init__(self) -> None:
        if self.cycle and set(self.cycle) != set(range(min(self.fragments, self.blocks))):
            raise ValueError("its cycle does not give every fragment a turn")

    @property
    def rate_factor(self) -> float:
        return self.mending.rate_factor if self.mending else 1.0

    def matches(self, must_match: dict[str, Any]) -> bool:
        """A name that only one side knows, as between releases, is left out."""
        names = self.must_match.keys() & must_match.keys()
        return all(self.must_match[name] == must_match[name] for name in names)


class Terms(Struct):
    """The rules of membership. They may change from one day to the next, so they are no part of the run."""

    nodes: Positive  # expected at the start
    min_nodes: Positive
    timeout: Annotated[float, Meta(gt=0)]  # seconds of silence after which a node is lost


class TurnPosition(Struct):
    step: Count
    turn: Count  # the next that the node must apply
    schedule: Schedule
    hash: str = ""  # of the turns that it has applied, if a coordinator decided them

    def __post_init__(self) -> None:
        lengths = [self.schedule.fragments, *(stretch.sync_every for stretch in self.schedule.stretches)]
        if len(lengths) < 2 or min(lengths) < 1:
            raise ValueError("its schedule has no rounds")


class Report(Struct):
    """What a node says of itself, for `eftdist status` and for fitting rounds to the link."""

    step: Count = 0
    tokens: Count = 0  # that the whole run has trained on, up to that step
    loss: Amount | None = None
    tokens_per_s: Amount = 0.0  # this node's, while it computes
    step_seconds: Amount = 0.0  # computing, in one step
    turn_seconds: Amount = 0.0  # encoding and applying, in one turn
    waiting: Amount = 0.0  # the share of its time that it has lately waited
    waits_for: int | None = None  # the node whose messages kept it waiting most
    speedup: Amount | None = None  # of the run, against the fastest node alone
    advice: str | None = None
    host: str = ""


class _Message(Struct, tag=True, array_like=True):
    pass


# From a node.


class Hello(_Message):
    session: str  # random, and the same for as long as the node's process lives
    node: Count | None  # None asks the coordinator for a number
    ranks: Positive
    share: Annotated[float, Meta(ge=1e-9, le=1e9)] | Literal["auto"] | None
    run: Run
    terms: Terms | None  # None accepts the run's
    position: TurnPosition | None  # None where the node has no weights of this run
    is_training: bool = False  # it only lost its connection
    known_nodes: list[int] = []  # those that may hold later steps than this one
    accepts_gaps: bool = False  # the user allows going on without them
    speed: Amount = 0.0  # rows a second, in its forward and backward passes alone
    stage: StageName | None = None  # None where its folder is new
    is_anonymous: bool | None = None  # None leaves its member's wish as it is
    revocations: list[str] = []  # as a `Pulse` last gave them, for a coordinator that was restored from a backup


class Heartbeat(_Message):
    report: Report


class Sample(Struct):
    prompt: Annotated[str, Meta(max_length=4096)]
    text: Annotated[str, Meta(max_length=4096)]


class Validated(_Message):
    step: Count
    loss: Amount
    samples: Annotated[list[Sample], Meta(max_length=16)]


class DataPlace(_Message):
    """Where the run stands in its data after a step. Only nodes can read the content."""

    step: Count
    content: Annotated[bytes, Meta(max_length=2**19)]


class MessageChunk(_Message):
    turn: Count
    offset: Count
    size: Count
    data: bytes
    steps: Count = 0  # since the node's last message, if it goes at its own pace


class Received(_Message):
    """The node has all of a turn's delivery."""

    turn: Count
    upload_seconds: Amount | None  # that its own message took


class Needs(_Message):
    """The node has applied every turn before this one."""

    turn: Count


class Holdings(_Message):
    """Answers `CatchUp`. For each fragment: the turn up to which the node's copy is current, and its checksum."""

    fragments: list[tuple[Count, int] | None]


class Leaving(_Message):
    """The node takes no more rows. Its last messages follow, and then it closes the connection."""

    last_turn: int  # −1 from a node that has written the finished model
    step: Count = 0  # the last that it has taken
    skipped_turns: list[Count] = []  # before `last_turn`, for which it sends no message


# From a visitor, in place of `Hello`.


class Ask(_Message):
    what: Literal["run", "stage", "status", "history", "model", "rights"]  # the last is refused to all but the owner
    step: Count | None = None  # as of the last snapshot that is not past it, and not as of now


class PutFile(_Message):
    """Its chunks follow, unless the coordinator answers that it has it."""

    hash: Digest
    size: Count


class GetFile(_Message):
    hash: Digest


class Buffers(_Message):
    """Names a file that has been put, with a node's buffers as of a step, such as the statistics of batch norm."""

    node: Count
    step: Count
    hash: Digest


# From the owner, in place of `Hello`.


class Admit(_Message):
    name: str
    watch_only: bool


class Revoke(_Message):
    name: str


class Change(_Message):
    """The coordinator holds the run, and answers with `Described`. `NextStage` then follows."""

    stage: StageName  # that is to end
    from_step: Count | None


class NextStage(_Message):
    run: Run
    files: Digest | None  # of the config and tokenizer, unless they stay as they are


# Either way.


class FragmentChunk(_Message):
    """Part of one fragment of s and v, as float32, with every turn before `turn` applied."""

    index: Count
    turn: Count
    offset: Count
    size: Count
    data: bytes
    checksum: int = 0  # of the whole fragment's s, from the coordinator


class DataChunk(_Message):
    data: bytes


class FilesChunk(_Message):
    """Part of the model's config and tokenizer, which are one msgpack map from file names to bytes."""

    offset: Count
    size: Annotated[int, Meta(ge=0, le=2**28)]
    data: bytes


# From the coordinator.


class Welcome(_Message):
    node: Count
    terms: Terms
    stage: StageName


class Refused(_Message):
    why: str
    may_pass: bool = False  # asking again later may succeed
    run: Run | None = None  # where the node differs from it
    is_stage_over: bool = False
    is_revoked: bool = False


class Pulse(_Message):
    """Answers a heartbeat."""

    waiting_for: str | None  # why the run, or this node, cannot go on now
    wants_weights: bool  # the coordinator lacks some of the shared weights
    revocations: list[str] = []  # one for each revoked invite. Only the owner's secret can make or read one


class TakeRows(_Message):
    """From `turn` on, the node takes rows."""

    turn: Count
    step: Count | None  # where a node that has caught up goes on; None for one that keeps its place
    tokens: int
    first_new_turn: Count  # earlier ones were decided before now
    schedule: Schedule
    roster: list[Seat]
    data_place: bytes | None = None  # the last that a node reported up to `step`


class CatchUp(_Message):
    """The node has no rows until it has the run's newest shared weights."""

    why: str | None = None
    keeps_weights: bool = True  # replaying turns may bring those that it has up to date
    other_history: bool = False  # the run does not hold this node's steps, so it should keep a copy of them


class Download(_Message):
    """Answers `Holdings`. These fragments follow, and then every turn from `turn` on."""

    turn: Count
    fragments: list[Count]
    size: Count  # in bytes
    hash: str = ""  # of the turns before `turn`


class Uploaded(_Message):
    turn: Count


class PartChunk(_Message):
    """Part of a one-bit message, which a `Decided` may then name."""

    name: str
    turn: Count
    offset: Count
    data: bytes


class Decided(_Message):
    decision: Decision
    parts: list[str | None]  # None stands for the node's own message
    hashes: list[str]  # of all its parts, also where the node needs none


class WantFragment(_Message):
    index: Count


class WantFiles(_Message):
    pass


class Described(_Message):
    """Answers a visitor. The files follow, and for "model" each fragment of s."""

    run: Run
    stage: StageName
    step: Count
    tokens: Count
    story: dict[str, Any]  # for the model's card
    ending: Ending | None  # under a budget
    data_place: bytes | None  # the last that a node reported up to `step`


class Answer(_Message):
    content: dict[str, Any]


_FromNode = Hello | Heartbeat | Validated | DataPlace | MessageChunk | Received | Needs | Holdings | Leaving
_FromVisitor = Ask | PutFile | GetFile | Buffers | Admit | Revoke | Change | NextStage
_ToNode = Welcome | Pulse | TakeRows | CatchUp | Download | Uploaded | PartChunk | Decided | WantFragment | WantFiles
_EitherWay = FragmentChunk | FilesChunk | DataChunk
ToCoordinator = _FromNode | _FromVisitor | _EitherWay
FromCoordinator = _ToNode | Refused | Described | Answer | _EitherWay
