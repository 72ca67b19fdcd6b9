"""Which of a failed attempt's errors is shown."""

from launcher.run_folder import RunFolder


def first_error(folder: RunFolder) -> str | None:
    """That of the rank that failed first, with its node where the node check has recorded the nodes."""
    errors = folder.read_errors()
    if not errors:
        return None
    first, cluster = errors[0], folder.read_config().cluster
    events = folder.read_events()
    begun = max((index for index, event in enumerate(events) if event["kind"] in ("launch", "allocate")), default=0)
    nodes = next((event["nodes"] for event in reversed(events[begun:]) if event["kind"] == "check"), None)
    who = f"Rank {first.rank}" + (f" on {nodes[first.rank // int(cluster.gpus_per_node)]}" if nodes else "")
    return f"{who} failed:\n{first.traceback.rstrip()}" if first.traceback else f"{who} failed: {first.message}"


def gist(failure: str) -> str:
    """One line: which rank, and the end of its traceback."""
    first, *rest = failure.splitlines()
    return " ".join([first, *rest[-1:]])
