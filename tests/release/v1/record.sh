#!/bin/sh
# Commit 087d550 wrote the files of this folder with these commands. Never write them again.
set -eu
piper-profile import times.csv --base h100 --out profile.json --json >printed/import.json
piper-sim job.toml --pp 2 --schedule zerobubble --out sim
piper-tune job.toml --trials 4 --validate 0 --cores 1 --out search
piper-run job.toml --zero 1 --steps 2 --launcher spawn --no-report --out run
piper-run job.toml --zero 1 --steps 4 --launcher spawn --resume run --out later --json >printed/resumed.json
piper-profile refine job.toml --step '3ms' --json >printed/refine.json
piper-profile measure --ranks 2 --out measured.json --json >printed/measure.json
rm -r later sim/report.html sim/dag.dot sim/trace.json sim/plans.txt sim/*.csv
rm search/report.html search/*.csv
