"""The tuned plan against the default and twelve candidates, all run on two local ranks.

    python -m experiments.slow_link 1000 python -m experiments.tuner_quality.measured

The tuner picks its winner as usual. All are then timed afresh, so its own measurements are not
what it is judged by.
"""

from piper.cluster.pool import Pool
from piper.job import load_job
from piper.schedules.strategy import Strategy
from piper.text import seconds_text
from piper.training.training import Training
from tune import tune_job
from tune.candidates import shortlist
from tune.validate.runs import validate
from tune.workers import Workers

JOB = {"model.name": "tiny", "model.layers": 4, "model.hidden": 256, "model.ffn": 768}
JOB |= {"model.seq_len": 64, "cluster.devices": 2, "train.global_batch": 8}
CANDIDATES = 12


def main() -> None:
    job = load_job(None, JOB)
    result = tune_job(job, trials=40, launcher="spawn")
    field = shortlist(result.candidates, CANDIDATES)
    entrants = {c.strategy: c for c in (result.best, *field, result.default) if c}
    subject = job.subject(real_weights=False)

    def load(strategy: Strategy, pool: Pool) -> Training:
        return Training(
            subject, result.evaluator.program(strategy), pool, optimizer=job.optimizer()
        )

    with Workers(2, "cpu", "spawn") as workers:
        ran = validate([*entrants.values()], load, workers.pool, next(job.batches(subject)))
    seconds = {c.strategy: c.measured.step_seconds for c in ran if c.measured}
    for candidate in ran:
        measured = candidate.failure or seconds_text(seconds[candidate.strategy])
        simulated = seconds_text(candidate.predicted.step_seconds)
        print(f"{measured:>9} measured {simulated:>9} simulated  {candidate.strategy}")
    tuned = seconds[result.best.strategy]
    print(f"tuned: {seconds[Strategy(dp=2)] / tuned:.2f} times as fast as the default,")
    print(f"and {tuned / min(seconds.values()) - 1:.1%} slower than the best of {len(seconds)}")


if __name__ == "__main__":
    main()
