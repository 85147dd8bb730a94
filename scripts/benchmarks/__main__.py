"""Measures reshard beside its peers, checks each output, and prints Markdown tables. Run nothing else meanwhile."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import conversions, report, scale, training
from benchmarks.measure import Row

RACES = {
    "main": conversions.main_jobs,
    "other": conversions.other_jobs,
    "recipe": conversions.recipe_job,
    "zero": conversions.zero_job,
    "training": training.training_jobs,
    "tenfold": conversions.tenfold_job,
}
TABLES = {"planning": scale.planning, "s3": scale.traffic}


def main() -> None:
    groups = [*RACES, *TABLES]
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=groups, default=groups, help="tenfold needs 50 GB of disk, the rest 20"
    )
    parser.add_argument("--folder", type=Path, help="keep the workloads here for the next run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each command; the median is shown")
    parser.add_argument("--chart", type=Path, help="also write the ratios to this SVG file")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:  # /tmp is often in memory
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows: list[Row] = []
        for row in (row for name in RACES if name in arguments.only for row in RACES[name](folder, arguments.rounds)):
            print(report.table_row(row) if rows else f"{report.HEADER}\n{report.table_row(row)}", flush=True)
            rows.append(row)
        for name in (name for name in TABLES if name in arguments.only):
            print("", *TABLES[name](folder), sep="\n", flush=True)
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))


if __name__ == "__main__":
    main()
