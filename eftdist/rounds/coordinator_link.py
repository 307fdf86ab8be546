"""A node's link through the coordinator. A thread keeps the connection, and makes it again whenever it is lost."""

import asyncio
import contextlib
import hashlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import msgspec
from websockets.exceptions import ConnectionClosed

from eftdist.parallel.codec import BLOCK
from eftdist.rounds.link import Idle, Link, SharedRows
from eftdist.rounds.messages import Delivery, turn_hash
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import CONNECTION_ERRORS, Connection, WrongSecret, chunk_spans, connect, explain
from eftdist.rounds.net.invite import Invite

_ROW_BYTES, _PIECE_BYTES = 4 * BLOCK, 2**24
_POLL_SECONDS = 0.25  # after which `receive` returns, so that its caller can look for signals
_HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = (0.05, 0.2, 0.5, 1.0)  # the last repeats
_FIRST_TIMEOUT = 60.0  # until the run's terms are known


class CoordinatorLink(Link):
    """The training thread calls the public methods. All the others run in the connection's thread."""

    def __init__(self, invite: Invite, hello: p.Hello, files: dict[str, bytes]) -> None:
        self._report = p.Report()  # it goes out with each heartbeat
        self._invite, self._hello, self._files = invite, hello, files
        self.revocations = hello.revocations
        self._timeout = hello.terms.timeout if hello.terms else _FIRST_TIMEOUT
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()  # for the training thread
        self._own: dict[int, bytes] = {}  # this node's messages by turn, until the training thread has the answers
        self._downloaded = self._sent_before = 0

        self._connection: Connection | None = None
        self._undecided: dict[int, tuple[bytes, int]] = {}  # each turn's message and steps, until it is answered
        self._hash = hello.position.hash if hello.position else ""  # of the turns that have arrived
        self._latest: dict[type, msgspec.Struct] = {}  # of each kind of message that a new connection repeats
        self._is_leaving = self._is_closing = self._has_had_a_damaged_turn = False
        self._forget_connection()
        self._wake, self._flushed = asyncio.Event(), threading.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._task,), daemon=True)
        self._thread.start()

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        connection = self._connection
        return self._sent_before + (connection.bytes_sent if connection else 0)

    def send(self, turn: int, payload: bytes, steps: int = 0) -> None:
        self._own[turn] = payload
        self._loop.call_soon_threadsafe(self._add_message, turn, payload, steps)

    def has_news(self) -> bool:
        return not self._events.empty()

    def receive(self, turn: int) -> object:
        """Returns the next `Delivery`, `SharedRows` or order from the coordinator; or else, soon, `Idle`."""
        began = time.perf_counter()
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            event = Idle(self.waiting_for, self._downloaded)
        self.seconds_waited += time.perf_counter() - began
        if isinstance(event, p.CatchUp):
            self._own = {}
        if not isinstance(event, Delivery):
            return event
        decision, parts, _ = event
        own = self._own.pop(decision.turn, None)
        counted = bytearray(own) if own and self._hello.node in decision.counted else None
        return Delivery(decision, [counted if part is None else part for part in parts], counted)

    def post(self, message: msgspec.Struct) -> None:
        """Sends a small message ahead of any chunks. It is dropped if the connection is down."""
        if isinstance(message, p.Report):
            self._report = message
            return
        if isinstance(message, p.Leaving):  # the coordinator hears no more after it
            self.post(p.Heartbeat(self._report))
        self._loop.call_soon_threadsafe(self._add_control, message)

    def upload_fragment(self, index: int, turn: int, content: memoryview) -> None:
        """Sends a fragment of s and v to a coordinator that lacks it, whenever no turn needs the uplink."""
        size = len(content)
        chunks = (p.FragmentChunk(index, turn, span.start, size, bytes(content[span])) for span in chunk_spans(size))
        self._loop.call_soon_threadsafe(self._add_bulk, chunks)

    def close(self) -> None:
        """Gives messages that have not been sent yet the run's timeout, if the coordinator is in reach."""
        self._loop.call_soon_threadsafe(self._begin_flush)
        self._flushed.wait(self._timeout)
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(2)

    def _forget_connection(self) -> None:
        self._sent_before, self._connection = self.bytes_sent, None
        self._may_upload = self.wants_weights = False
        self._control: deque[msgspec.Struct] = deque()
        self._message: Iterator[msgspec.Struct] = iter(())  # the rest of the one that is being sent
        self._bulk: deque[Iterator[msgspec.Struct]] = deque()
        self._upload_began: dict[int, float] = {}  # by turn
        self._upload_seconds: dict[int, float] = {}
        self._parts: dict[int, dict[str, bytearray]] = defaultdict(dict)  # by turn and name
        self._fragment = bytearray()

    def _add_message(self, turn: int, payload: bytes, steps: int) -> None:
        position = self._hello.position
        if position is None or turn >= position.turn:  # a node that repeats steps has the answers before it asks
            self._undecided[turn] = payload, steps
            self._wake.set()

    def _add_control(self, message: msgspec.Struct) -> None:
        if isinstance(message, p.Holdings):
            self._undecided.clear()
            if self._has_had_a_damaged_turn:  # so that the weights come by download, and not through that turn again
                message, self._has_had_a_damaged_turn = p.Holdings([None] * len(message.fragments)), False
        if isinstance(message, p.Validated | p.DataPlace):
            self._latest[type(message)] = message
        self._is_leaving = self._is_leaving or isinstance(message, p.Leaving)
        if self._connection:
            self._control.append(message)
            self._wake.set()

    def _add_bulk(self, chunks: Iterator[msgspec.Struct]) -> None:
        if self._connection:
            self._bulk.append(chunks)
            self._wake.set()

    def _begin_flush(self) -> None:
        self._is_closing = True
        self._check_flushed()

    def _check_flushed(self) -> None:
        all_arrived = self._undecided.keys() <= self._upload_seconds.keys() or not self._may_upload
        if self._is_closing and all_arrived and not self._control:
            self._flushed.set()

    async def _stay_connected(self) -> None:
        failures = 0
        with contextlib.suppress(asyncio.CancelledError):
            while not self._is_leaving:
                try:
                    async with connect(self._invite) as connection:
                        self._connection, failures = connection, 0
                        await connection.send_if_open(self._hello)
                        await self._converse(connection)
                except WrongSecret as error:
                    self._events.put(p.Refused(str(error)))
                except CONNECTION_ERRORS as error:
                    self.waiting_for = f"the coordinator at {self._invite.address} ({explain(error)})"
                self._forget_connection()
                self._check_flushed()
                await asyncio.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
                failures += 1
        self._flushed.set()

    async def _converse(self, connection: Connection) -> None:
        """Returns or raises when the connection is of no more use."""
        jobs = (self._read(connection), self._write(connection), self._beat(connection))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _beat(self, connection: Connection) -> None:
        """Silence is counted in heartbeats, not by the clock, so that a node that was suspended blames nobody."""
        received, silence = 0, 0.0
        while silence <= self._timeout:
            period = min(_HEARTBEAT_SECONDS, self._timeout / 4)
            self._add_control(p.Heartbeat(self._report))
            await asyncio.sleep(period)
            silence = silence + period if connection.bytes_received == received else 0.0
            received = connection.bytes_received
        connection.abort()
        raise TimeoutError

    def _next_to_write(self) -> msgspec.Struct | None:
        """Control messages go first, then the turns' messages in order, and then the rest."""
        if self._control:
            return self._control.popleft()
        if chunk := next(self._message, None):
            return chunk
        if self._may_upload and (unsent := self._undecided.keys() - self._upload_began.keys()):
            turn = min(unsent)
            (payload, steps), self._upload_began[turn] = self._undecided[turn], time.monotonic()
            spans = chunk_spans(len(payload))
            self._message = (p.MessageChunk(turn, span.start, len(payload), payload[span], steps) for span in spans)
            return next(self._message)
        while self._bulk:
            if chunk := next(self._bulk[0], None):
                return chunk
            self._bulk.popleft()
        return None

    async def _write(self, connection: Connection) -> None:
        try:
            while True:
                self._wake.clear()
                while (message := self._next_to_write()) is not None:
                    await connection.send(message)
                self._check_flushed()
                await self._wake.wait()
        except ConnectionClosed:
            # The coordinator may have said why it hung up, so the reader is left to end the conversation.
            await asyncio.Future()

    async def _read(self, connection: Connection) -> None:
        while True:
            message = await connection.receive()
            if isinstance(message, p.Refused) and message.may_pass:
                self.waiting_for = message.why
                await asyncio.sleep(_RETRY_SECONDS[-1])
                return
            self._is_leaving = self._is_leaving or isinstance(message, p.Refused)
            self._handle(message)
            if isinstance(message, p.Refused):
                return

    def _handle(self, message: msgspec.Struct) -> None:
        match message:
            case p.Pulse(waiting_for, wants_weights, revocations):
                self.revocations = self._hello.revocations = revocations
                self.waiting_for, self.wants_weights = waiting_for, wants_weights
            case p.Welcome(node, terms, stage):
                self._hello.node, self._hello.stage, self._timeout = node, stage, terms.timeout
                self._control.extend(self._latest.values())  # the last connection may have lost them
                self._wake.set()
                self._events.put(message)
            case p.TakeRows():
                self._start(message)
            case p.CatchUp():
                self._may_upload, self._message = False, iter(())
                self._hello.position, self._hello.is_training = None, False
                self._upload_began, self._upload_seconds = {}, {}
                self._parts.clear()
                self._events.put(message)
            case p.Download():
                self._downloaded, self._hash = 0, message.hash
                self._events.put(message)
            case p.Uploaded(turn) if turn in self._upload_began:
                self._upload_seconds[turn] = time.monotonic() - self._upload_began[turn]
                self._check_flushed()
            case p.PartChunk(name, turn, _, data):
                self._parts[turn].setdefault(name, bytearray()).extend(data)
            case p.Decided():
                self._deliver(message)
            case p.FragmentChunk(index, turn, offset, size, data, checksum):
                self._fragment = self._fragment if offset else bytearray()
                self._fragment.extend(data)
                self._downloaded += len(data)
                end, has_whole_rows = offset + len(data), len(self._fragment) % _ROW_BYTES == 0
                if end == size or (len(self._fragment) >= _PIECE_BYTES and has_whole_rows):
                    first_row = (end - len(self._fragment)) // _ROW_BYTES
                    self._events.put(
                        SharedRows(index, turn, first_row, self._fragment, checksum if end == size else None)
                    )
                    self._fragment = bytearray()
            case p.WantFiles():
                packed = msgspec.msgpack.encode(self._files)
                self._add_bulk(p.FilesChunk(span.start, len(packed), packed[span]) for span in chunk_spans(len(packed)))
            case p.WantFragment() | p.Refused():
                self._events.put(message)

    def _start(self, start: p.TakeRows) -> None:
        if start.step is not None or self._hello.position is None:
            self._hello.position = p.TurnPosition(start.step or 0, start.turn, start.schedule, self._hash)
        self._hello.is_training, self._hello.known_nodes = True, [seat.node for seat in start.roster]
        self._may_upload = True
        self._wake.set()
        self._events.put(start)

    def _deliver(self, decided: p.Decided) -> None:
        decision, turn = decided.decision, decided.decision.turn
        arrived = self._parts.pop(turn, {})
        parts = [None if name is None else arrived[name] for name in decided.parts]
        hashes = (hashlib.sha256(part).hexdigest() for part in parts if part is not None)
        is_whole = set(hashes) <= set(decided.hashes)
        if not is_whole or (self._hash and turn_hash(self._hash, decision, decided.hashes) != decision.hash):
            self._hello.position, self._hello.is_training, self._has_had_a_damaged_turn = None, False, True
            raise msgspec.ValidationError(f"turn {turn:,} is damaged")  # this node connects again, and catches up
        self._hash, self.waiting_for = decision.hash, None
        self._events.put(Delivery(decision, parts, None))  # type: ignore[arg-type]
        self._undecided.pop(turn, None)
        self._upload_began.pop(turn, None)
        self._add_control(p.Received(turn, self._upload_seconds.pop(turn, None)))
        if self._hello.is_training and decision.schedule:
            step = max(decision.schedule.step_of(turn), decision.step)
            self._hello.position = p.TurnPosition(step, turn + 1, decision.schedule, self._hash)
            self._hello.known_nodes = [seat.node for seat in decision.roster]
