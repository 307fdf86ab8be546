"""`coordinate`."""

from typing import Any

from eftdist.cli import terminal
from eftdist.cli.options import with_settings
from eftdist.config.settings import parse
from eftdist.errors import BadInput, gist
from eftdist.membership.channel import listen, read_secret
from eftdist.membership.coordinator import Coordinator


@with_settings(["master_addr", "master_port", "secret_file"])
def coordinate(flags: dict[str, Any]) -> None:
    """Keep the roll of a --min-nodes run on this machine, so that any node may leave. It needs no GPU."""
    values = parse(flags)
    if "master_addr" not in values:
        raise BadInput("coordinate needs --master-addr: this machine's address, as the nodes will be given it")
    address, secret = (
        (values["master_addr"].strip("[]"), values.get("master_port", 29_500)),
        read_secret(values.get("secret_file")),
    )
    try:
        listener = listen(address)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot listen on {address[0]}, port {address[1]}: {gist(error)}") from error
    if not secret:
        terminal.warn("without --secret-file, no node can join the run once it has begun")
    terminal.say(f"Listening on {address[0]}, port {address[1]}. Ctrl-C ends it; the nodes then save and wait.")
    Coordinator(listener, secret, terminal.say).run()
