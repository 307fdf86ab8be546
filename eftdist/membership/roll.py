"""The coordinator's decisions: who belongs to the run, and whose messages count in each turn. It does no I/O.

A turn is decided once every member has every other's message. So whoever dies and whenever, all that go on hold all the
messages that count.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from eftdist.membership.channel import Note

STUCK_SECONDS = 1800  # for a node that is alive, but never ends its period


class State(StrEnum):
    WAITING = "waiting"  # for the run to form
    JOINING = "joining"
    CAUGHT_UP = "caught up"
    TRAINING = "training"


@dataclass
class Member:
    hello: Note  # node, address, ranks, share, saved, identity, nodes, min_nodes, timeout
    tell: Callable[[Note], None]
    heard: float
    state: State = State.WAITING
    donor: int | None = None  # who hands a joiner the state
    turn: int = -1  # that it has sent its message for
    has: set[int] = field(default_factory=set)  # whose messages of that turn
    bytes_received: int = 0
    offer: Note | None = None  # to the founders' one all-gather


class Ending(NamedTuple):
    """Of a run that took all its steps."""

    identity: Note
    turn: int  # that its last checkpoints hold
    nodes: list[int]


def founding(saved: dict[int, list[Note]]) -> tuple[int, list[int]]:
    """The step to go on from, and the nodes that hold it. `saved` is each node's checkpoints, newest first.

    That is the newest, unless these very nodes were killed in the middle of saving it: they then go back to the one
    before it, which repeats the run exactly.
    """

    def key(checkpoint: Note) -> tuple[int, int, str]:
        return checkpoint["step"], checkpoint["turn"], checkpoint["lineage"]

    def holders(checkpoint: Note) -> list[int]:
        return [node for node in sorted(saved) if key(checkpoint) in map(key, saved[node])]

    if not any(saved.values()):
        return 0, sorted(saved)
    newest, *before = max(filter(None, saved.values()), key=lambda own: (key(own[0])[:2], len(holders(own[0]))))
    if before and holders(newest) != newest["roster"] == holders(before[0]) == before[0]["roster"] == sorted(saved):
        newest = before[0]
    return newest["step"], holders(newest)


class Roll:
    def __init__(self, admits: bool, new_lineage: Callable[[], str], log: Callable[[str], None]) -> None:
        """Without `admits`, nobody is given the run's state."""
        self._admits, self._new_lineage, self._log = admits, new_lineage, log
        self.members: dict[int, Member] = {}
        self._gone: dict[int, str] = {}  # how each former member went
        self._terms: Note = {}  # the first node's hello
        self._running = False
        self._lineage = ""  # tells this formation's checkpoints from another's at the same step
        self._decided = -1
        self._announced: Note = {}
        self._enough_since: float | None = None
        self._progress_at = 0.0
        self._ending: Ending | None = None

    def _in(self, *states: State) -> dict[int, Member]:
        return {node: member for node, member in sorted(self.members.items()) if member.state in states}

    def _refusal(self, hello: Note) -> Note | None:
        # A node that missed the end would form the run again from its own checkpoint, and end with another model.
        ending, turn = self._ending, max((checkpoint["turn"] for checkpoint in hello["saved"]), default=-1)
        if ending and hello["identity"] == ending.identity and turn < ending.turn:
            return {"refused": "finished", "nodes": ending.nodes}
        if hello["identity"] != self._terms["identity"]:
            return {"refused": "differs", "identity": self._terms["identity"]}
        if hello["node"] in self.members:
            return {"refused": "taken"}
        ranks = hello["ranks"] + sum(member.hello["ranks"] for member in self.members.values())
        if ranks > hello["identity"]["batch_size"]:
            return {"refused": "crowded", "ranks": ranks}
        return {"refused": "no secret"} if self._running and not self._admits else None

    def enrol(self, hello: Note, tell: Callable[[Note], None], now: float) -> Member | None:
        self._terms = self._terms if self.members else hello
        if refusal := self._refusal(hello):
            tell(refusal)
            return None
        member = self.members[hello["node"]] = Member(hello, tell, now)
        self._gone.pop(hello["node"], None)
        self._log(f"Node {hello['node']} has come.")
        if self._running:
            self._begin_joining(member)
        self.tick(now)
        return member

    def _begin_joining(self, member: Member) -> None:
        member.state = State.JOINING
        member.tell({"join": True, "lineage": self._lineage})

    def hear(self, member: Member, note: Note, now: float) -> None:
        member.heard = now
        if note.get("bytes_received", 0) > member.bytes_received or note.get("turn", -1) > member.turn:
            self._progress_at = now
        member.bytes_received = note.get("bytes_received", member.bytes_received)
        if "turn" in note:
            member.turn, member.has = note["turn"], set(note["has"])
        if note.get("caught_up") and member.state == State.JOINING:
            member.state = State.CAUGHT_UP
        member.offer = note.get("offer", member.offer)
        if note.get("beat"):
            member.tell({"beat": True, "present": sorted(self.members)})
        if note.get("final_turn") and not (self._ending and self._ending.identity == member.hello["identity"]):
            self._ending = Ending(member.hello["identity"], note["final_turn"], list(self._in(State.TRAINING)))
            self._log("The run has finished.")
        if note.get("leaving"):
            self.drop(member, "left")
        self.tick(now)

    def drop(self, member: Member, how: str) -> None:
        node = member.hello["node"]
        if self.members.get(node) is not member:
            return
        del self.members[node]
        self._gone[node] = how
        self._log(f"Node {node} {how if how == 'left' else f'was {how}'}.")
        member.tell({"halt": f"this node was {how}"})
        for joiner in [each for each in self.members.values() if each.donor == node]:
            self.drop(joiner, "cut off from the node that it was joining through")

    def tick(self, now: float) -> None:
        for member in [each for each in self.members.values() if now - each.heard > self._terms["timeout"]]:
            self.drop(member, "lost")
        if not self._running:
            self._form(now)
            return
        self._drop_the_unreachable(now)
        self._decide(now)  # first: what all have is good, even if too few are left to go on from it
        if len(self.members) < self._terms["min_nodes"] or not self._in(State.TRAINING):
            self._dissolve()

    def _form(self, now: float) -> None:
        enough = bool(self.members) and len(self.members) >= self._terms["min_nodes"]
        self._enough_since = (now if self._enough_since is None else self._enough_since) if enough else None
        if self._enough_since is None:
            return
        if len(self.members) < self._terms["nodes"] and now - self._enough_since < self._terms["timeout"]:
            return
        step, founders = founding({node: member.hello["saved"] for node, member in self.members.items()})
        self._running, self._lineage, self._decided, self._progress_at = True, self._new_lineage(), -1, now
        for node in founders:
            self.members[node].state = State.TRAINING
        self._announced = self._roster()
        for node, member in list(self.members.items()):
            if node in founders:
                member.tell({"start": step, "lineage": self._lineage} | self._announced)
            elif self._admits:
                self._begin_joining(member)
            else:
                member.tell({"refused": "no secret"})
                del self.members[node]
        self._log(f"The run goes on from step {step:,}, on nodes {', '.join(map(str, founders))}.")

    def _dissolve(self) -> None:
        why = f"fewer than --min-nodes {self._terms['min_nodes']} are left"
        for member in self.members.values():
            member.tell({"halt": why})
        self.members, self._running, self._enough_since = {}, False, None
        self._log("No run is under way. Waiting for nodes.")

    def _lacking(self) -> list[tuple[int, int]]:
        """Each member that lacks a message of the open turn, and whose."""
        training = self._in(State.TRAINING)
        has = {node: member.has if member.turn > self._decided else set() for node, member in training.items()}
        return [(node, sender) for node in training for sender in training if sender not in has[node]]

    def _drop_the_unreachable(self, now: float) -> None:
        """Nodes that reach the coordinator may still be cut off from each other, or stuck."""
        lacking = self._lacking()
        computing = [node for node, sender in lacking if node == sender]
        if lacking and now - self._progress_at > (STUCK_SECONDS if computing else self._terms["timeout"]):
            blame = Counter(computing or [node for pair in lacking for node in pair])
            self.drop(self.members[max(blame, key=lambda node: (blame[node], node))], "cut off from the others")
            self._progress_at = now

    def _roster(self) -> Note:
        about = ("node", "address", "ranks", "share")
        others: list[Any] = [[node, "joining"] for node in self._in(State.JOINING, State.CAUGHT_UP, State.WAITING)]
        others += [[node, "left" if how == "left" else "lost"] for node, how in sorted(self._gone.items())]
        training = self._in(State.TRAINING).values()
        return {"roster": [{name: member.hello[name] for name in about} for member in training], "others": others}

    def _decide(self, now: float) -> None:
        training = self._in(State.TRAINING)
        if training and all(member.offer for member in training.values()):
            offers = [member.offer for member in training.values()]
            for member in training.values():
                member.offer = None
                member.tell({"offers": offers})
        if not training or self._lacking():
            return
        self._decided, self._progress_at = next(iter(training.values())).turn, now
        counted = set.intersection(*(member.has for member in training.values()))
        decision: Note = {"decided": self._decided, "counted": sorted(counted)}
        for member in self._in(State.CAUGHT_UP).values():
            member.state = State.TRAINING
        for node, joiner in self._in(State.JOINING).items():
            if joiner.donor is None:
                busy = Counter(member.donor for member in self._in(State.JOINING).values())
                joiner.donor = min(training, key=lambda donor: busy[donor])
                decision.setdefault("handovers", []).append([joiner.donor, node, joiner.hello["address"]])
        if (roster := self._roster()) != self._announced:
            decision |= roster
            self._announced = roster
        for member in training.values():
            member.tell(decision)
        for node, member in self._in(State.TRAINING).items():
            if node in training:  # it has sent a message, so it has all that its donor had for it
                member.donor = None
