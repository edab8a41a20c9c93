"""Turns outcomes into the JSON report's records, and those into the table's lines."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pumice._bench._case import Case
from pumice._bench._measure import Outcome

Record = dict[str, Any]


def summarize(
    family: str,
    case: Case,
    outcomes: Sequence[Outcome],
    bandwidth: float,
    matmul_rate: float | None = None,
) -> Record:
    """A speedup is the peer's median over Pumice's: above 1, Pumice is the faster."""
    own = outcomes[0].median
    peers = [
        {**_fields(peer), "speedup": peer.median / own if own and peer.median else None}
        for peer in outcomes[1:]
    ]
    best = min((p for p in peers if p["speedup"]), key=lambda p: p["speedup"], default=None)
    flops = case.flops() if case.flops and own else None
    return {
        "family": family,
        "case": case.name,
        "bytes_moved": case.bytes_moved,
        "in_place": case.in_place,
        "bandwidth": bandwidth,
        "bandwidth_share": case.bytes_moved / own / bandwidth if own else None,
        "flops": flops,
        "matmul_rate": matmul_rate,
        "matmul_share": flops / own / matmul_rate if flops and own and matmul_rate else None,
        "best_peer": best["name"] if best else None,
        "speedup": best["speedup"] if best else None,
        "pumice": _fields(outcomes[0]),
        "peers": peers,
    }


def format_header(environment: Record) -> str:
    hardware = environment.get("gpu") or (
        f"{environment['processor']}, {environment['backend']}, {environment['threads']} threads"
    )
    return (
        f"Pumice {environment['pumice']}, torch {environment['torch']}; {hardware}\n"
        f"Copy bandwidth {environment['copy_bandwidth'] / 1e9:.1f} GB/s. "
        "Times are medians; a ratio above 1 means that Pumice is faster."
    )


def format_case(record: Record) -> str:
    rows = [record["pumice"], *record["peers"]]
    width = max(32, *(len(row["name"]) for row in rows))
    lines = [f"{record['family']}: {record['case']}"]
    for row in rows:
        if row["status"] == "failed":
            text = f"failed: {row['error'].splitlines()[0]}"
        elif row["status"] != "ok":
            text = row["status"]
        else:
            peak = "" if row["peak_bytes"] is None else f"peak {row['peak_bytes'] / 1e6:5.0f} MB  "
            text = f"{_duration(row['median']):>10}  {peak}{_remark(row, record)}"
        lines.append(f"  {row['name']:<{width}}  {text}".rstrip())
    return "\n".join(lines)


def format_count(record: Record) -> str:
    table = record["table"]
    width = max(32, *map(len, table))
    columns = list(next(iter(table.values())))
    lines = [f"{record['family']}: {record['case']}", "  ".join([" " * (width + 2), *columns])]
    for name, row in table.items():
        values = (f"{row[column]:{len(column)}.2f}" for column in columns)
        lines.append("  ".join([f"  {name:<{width}}", *values]))
    return "\n".join(lines)


def _fields(outcome: Outcome) -> Record:
    return {**asdict(outcome), "median": outcome.median}


def _remark(row: Record, record: Record) -> str:
    if row is record["pumice"] and record["matmul_share"] is not None:
        rate = record["matmul_rate"] / 1e9
        return f"{record['matmul_share']:7.0%} of dense matmul's {rate:.0f} GFLOP/s"
    if row is record["pumice"]:
        share = record["bandwidth_share"]
        kind = "in-place" if record["in_place"] else "copy"
        return f"{share:7.0%} of {kind} bandwidth" if share else ""
    if row["speedup"] is None:
        return ""
    return f"{row['speedup']:6.2f}x" + (" best peer" if row["name"] == record["best_peer"] else "")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
