"""The GPU figures of docs/results.md, from a GPU that may be lost at any minute.

    python benchmarks/gpu.py --cats CATS --cifar CIFAR10 --fashion FASHION [--only REGEX] [key=value ...]

Jobs start in order of importance and compile side by side. A timed job has the GPU to itself. Each job
appends its figures to results.jsonl in --out, and writes grids/NAME.png there as it ends. Running the
command again resumes the unfinished jobs. The settings apply to every run, to rehearse at a small size.
"""

import argparse
import json
import re
import shlex
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock

REPOSITORY = Path(__file__).resolve().parents[1]
# By name: the source's option, and the options of `wbgan shard`.
DATASETS = {
    "cifar": ("cifar", "--size 32 --labels label"),
    "cats64": ("cats", "--size 64"),
    "cats128": ("cats", "--size 128"),
    "cats500": ("cats", "--size 64 --holdout 4653"),  # 500 of the 5,153 remain
    "fashion": ("fashion", "--size 32 --channels 1"),
}
PRESETS = {
    "cifar": "wbgan32 model.conditional=true",
    "cats64": "wbgan64",
    "cats128": "wbgan128",
    "cats500": "wbgan64",
    "fashion": "wbgan32 model.channels=1",
}
TRAINING_MINUTES = [("cifar", 2), ("cats128", 2), ("cats64", 1), ("cifar", 6)]
COMPARISON_IMAGES = {"fashion": 256_000, "cifar": 256_000, "cats64": 128_000, "cats500": 128_000}
NONSATURATING = "loss.adversarial=nonsaturating loss.bound=none"
TUNING_IMAGES = 128_000
# One change each to the preset, by data set.
TUNING = {
    "cifar": [
        "seed=0",
        "seed=1",
        "train.lr=0.05",
        "train.lr=0.2",
        "loss.penalty_weight=0.03",
        "loss.penalty_weight=1",
        "train.batch_size=128",
        "model.width=256",
        "model.whiten=false",
        "model.feature_critic=timm:vit_small_patch14_dinov2.lvd142m@168",
        "train.adam_lr_ratio=0.04",
        "train.betas=0,0.99",
    ],
    "cats64": [
        "seed=0",
        "loss.penalty_weight=0.2",
        "loss.penalty_weight=5",
        "train.augment_probability=0.1",
        "train.augment=scale,color,translation,cutout",
    ],
    "cats128": ["loss.penalty_weight=0.4", "seed=0", "loss.penalty_weight=20"],
}
COMMON_SETTINGS = "data.flip=true eval.every=0 log.samples_every=0"
SECOND_EXTRACTOR = "timm:resnet18.a1_in1k@128"


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.directory = arguments, arguments.out.resolve()
        self.locked_wbgan = shlex.join([str(REPOSITORY / "benchmarks/gpu_command.py"), "gpu.lock"])

    def list_jobs(self):
        """Each job's name, and a function from that name to its figures."""
        for dataset in ("cats128", "cifar"):
            yield f"whole-{dataset}", partial(self.run_whole_job, dataset=dataset)
        yield "tests", self.run_tests
        for dataset, minutes in TRAINING_MINUTES:
            settings = f"{PRESETS[dataset]} train.minutes={minutes} checkpoint.every=8000 checkpoint.keep=100"
            run_timed_trial = partial(self.run_trial, dataset=dataset, is_timed=True)
            yield f"timed-{dataset}-{minutes}", partial(run_timed_trial, settings=settings)
            if dataset != "cats128":
                settings = settings.replace("wbgan", "baselines/shallow")
                yield f"timed-shallow-{dataset}-{minutes}", partial(run_timed_trial, settings=settings)
        for preset in ("wbgan32", "wbgan64", "wbgan128"):
            yield f"step-{preset}", partial(self.time_step, preset=preset)
        for dataset, changes in TUNING.items():
            for change in changes:
                name = re.sub(r"[^\w.]+", "-", f"tune-{dataset}-{change}")
                settings = f"{PRESETS[dataset]} train.images={TUNING_IMAGES} {change}"
                yield name, partial(self.run_trial, dataset=dataset, settings=settings, is_tuning=True)
        for seed in (0, 1):
            for dataset, images in COMPARISON_IMAGES.items():
                preset = PRESETS[dataset]
                recipes = {
                    "resnet": preset,
                    "shallow": preset.replace("wbgan", "baselines/shallow"),
                    "nonsaturating": f"{preset} {NONSATURATING}",
                    "pixel-critic": f"{preset} model.feature_critic=none",
                }
                for recipe, settings in recipes.items():
                    settings += f" train.images={images} seed={seed}"
                    yield (
                        f"{recipe}-{dataset}-{seed}",
                        partial(self.run_trial, dataset=dataset, settings=settings),
                    )
        for preset, dataset in {"celeba64": "cats64", "celebahq128": "cats128"}.items():
            for bound in ("sinkhorn", "none"):
                settings = f"{preset} loss.bound={bound} train.minutes=1"
                yield f"paper-{preset}-{bound}", partial(self.run_trial, dataset=dataset, settings=settings)

    def run_whole_job(self, name, dataset):
        """A user's commands, with a SIGTERM after the first log line. It is not timed, and takes no lock."""
        settings = self.make_settings(name, dataset, f"{PRESETS[dataset]} train.steps=600")
        command = f"-m accelerate.commands.launch --num_processes 1 -m wbgan_dist train {settings}"
        launcher, metrics = self.start_python(name, command), self.directory / "runs" / name / "metrics.jsonl"
        while launcher.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        for worker in psutil.Process(launcher.pid).children():
            worker.send_signal(signal.SIGTERM)
        launcher.communicate()
        stopped = json.loads(metrics.with_name("status.json").read_text())
        if stopped["state"] != "stopped":
            raise RuntimeError(f"After SIGTERM, the state is {stopped['state']!r}; expected 'stopped'.")
        self.run_python(name, command)
        scores = self.evaluate(name, dataset, f"--samples {self.arguments.samples}")
        return {"stopped_at": stopped["step"], "scores": scores} | self.summarize_run(name)

    def run_tests(self, name):
        make = ["make", "--old-file=.venv/.installed", "test-gpu", f"BIN={Path(sys.executable).parent}"]
        with (self.directory / "logs" / name).open("w") as log:
            subprocess.run(make, cwd=REPOSITORY, stdout=log, stderr=log, check=True)
        return {"summary": Path(log.name).read_text().splitlines()[-1]}

    def time_step(self, name, preset):
        """The bare step, for comparison with the timed runs' images per second."""
        command = (
            f"{self.locked_wbgan} bench {preset} {shlex.join(self.arguments.overrides)} --no-plain --json"
        )
        return self.run_python(name, command)[-1]

    def run_trial(self, name, dataset, settings, is_timed=False, is_tuning=False):
        settings, samples = self.make_settings(name, dataset, settings), self.arguments.samples
        records = self.run_python(name, f"{self.locked_wbgan} train {settings}")
        figures = {"settings": settings} | self.summarize_run(name) | (records[0] if records else {})
        reference = "cats64" if dataset == "cats500" else dataset
        if is_timed:
            scores = self.evaluate(name, reference, f"--samples {5 * samples}")
            self.append_result(f"{name}-final", figures | {"scores": scores})
            scores += self.evaluate(name, reference, f"--samples {samples} --all")
        else:
            scores = self.evaluate(name, reference, f"--samples {samples} --metrics fid,pr")
        if not is_tuning:
            scores += self.evaluate(
                name, reference, f"--samples {samples // 2} --extractor {SECOND_EXTRACTOR}"
            )
        if is_timed or dataset in ("cats500", "fashion"):
            options = f"--real shards/{dataset} --out grids/{name}-neighbours.png --overwrite --json"
            options += f" --samples {samples // 10}"
            figures["neighbours"] = self.run_python(name, f"-m wbgan_dist neighbours runs/{name} {options}")
        return figures | {"scores": scores}

    def evaluate(self, name, dataset, options):
        options = f"--real {self.get_shards(dataset)} {options} --json"
        records = self.run_python(name, f"{self.locked_wbgan} eval runs/{name} {options}")
        return [record for record in records if "fid" in record]

    def summarize_run(self, name):
        """Write the run's grid, and return its length and speed."""
        self.run_python(name, f"-m wbgan_dist sample runs/{name} grids/{name}.png --overwrite")
        lines = (self.directory / "runs" / name / "metrics.jsonl").read_text().splitlines()
        records = [record for record in map(json.loads, lines) if "images_per_second" in record]
        speed = statistics.median(record["images_per_second"] for record in records)
        return records[-1] | {"images_per_second": speed}

    def make_settings(self, name, dataset, settings):
        paths = f"data.path={self.get_shards(dataset)} run.dir=runs/{name}"
        return f"{settings} {paths} {COMMON_SETTINGS} {shlex.join(self.arguments.overrides)}"

    def get_shards(self, dataset):
        """Shard it unless another job has, once its source has been copied to this machine."""
        option, options = DATASETS[dataset]
        source, shards = getattr(self.arguments, option).absolute(), f"shards/{dataset}"
        with FileLock(self.directory / f"{dataset}.lock"):
            while not source.exists():
                time.sleep(0.5)
            if not (self.directory / shards / "index.json").exists():
                self.run_python(dataset, f"-m wbgan_dist shard {shlex.quote(str(source))} {shards} {options}")
        return shards

    def start_python(self, name, command):
        with (self.directory / "logs" / name).open("a") as log:
            argv = [sys.executable, *shlex.split(command)]
            return subprocess.Popen(argv, cwd=self.directory, stdout=subprocess.PIPE, stderr=log, text=True)

    def run_python(self, name, command):
        """Return the JSON lines that the command prints."""
        process = self.start_python(name, command)
        output, _ = process.communicate()
        if process.returncode:
            raise RuntimeError(f"`{command}` exited with {process.returncode}; see logs/{name}.")
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def append_result(self, name, figures):
        with (self.directory / "results.jsonl").open("a") as results:
            results.write(json.dumps({"job": name} | figures) + "\n")

    def run_job(self, name, measure):
        """Return whether it succeeded. The other jobs continue after a failure."""
        try:
            self.append_result(name, measure(name))
        except Exception as error:
            print(f"{name} failed: {error!r}", file=sys.stderr, flush=True)
            return False
        print(f"{name} finished.", flush=True)
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cats", type=Path, required=True, help="AFHQ's 5,153 cats, of 128 px or more")
    parser.add_argument("--cifar", type=Path, required=True, help="CIFAR-10's training set, as parquet files")
    parser.add_argument("--fashion", type=Path, required=True, help="Fashion-MNIST's 10,000 test images")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-figures"))
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--jobs", type=int, default=8, help="jobs that are started at a time")
    parser.add_argument(
        "--samples", type=int, default=10_000, help="for each score; 5 times that for a final one"
    )
    arguments = parser.parse_intermixed_args()
    benchmark = Benchmark(arguments)
    for name in ("grids", "logs"):
        (benchmark.directory / name).mkdir(parents=True, exist_ok=True)
    (results := benchmark.directory / "results.jsonl").touch()
    finished = {json.loads(line)["job"] for line in results.read_text().splitlines()}
    jobs = [
        job for job in benchmark.list_jobs() if re.search(arguments.only, job[0]) and job[0] not in finished
    ]
    with ThreadPoolExecutor(arguments.jobs) as executor:
        sys.exit(not all(list(executor.map(lambda job: benchmark.run_job(*job), jobs))))


if __name__ == "__main__":
    main()
