"""The same figures, to the last digit, however the work is spread or interrupted."""

import gc
import json
import os
import signal
import time
from contextlib import suppress

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import onnxce
from tests.support import DIGITS, start_command
from tests.tiny_models import classifier, identity, language_model, save, save_tokenizer

pytestmark = pytest.mark.slow

MODEL = DIGITS / "model.onnx"
TIMING = ("seconds", "rows_per_second", "resumed_rows")
ROWS, BATCH = 7200, 4


def figures(result):
    return json.loads(json.dumps({key: value for key, value in result.items() if key not in TIMING}))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("data"), np.load(DIGITS / "test.npz")
    noise = np.random.default_rng(0).normal(0, 0.2, (ROWS, 64)).astype("f4")
    pixels, label = np.tile(digits["pixels"], (ROWS // 360, 1)) + noise, np.tile(digits["label"], ROWS // 360)
    np.savez(folder / "a.npz", pixels=pixels[:1001], label=label[:1001])
    np.savez_compressed(folder / "b.npz", pixels=pixels[1001:], label=label[1001:])
    return [folder / "a.npz", folder / "b.npz"]


@pytest.fixture(scope="module")
def alone(data):
    result = onnxce.evaluate(MODEL, data, batch_size=BATCH, save_rows=data[0].with_name("rows.npy"))
    assert result.count == ROWS
    return figures(result)


def local_cluster(workers, processes):
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "worker_dashboard_address": None,
    }
    # With no dashboard the scheduler still serves its health routes, so they get a loopback address too.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, threads_per_worker=1, processes=processes, **options)


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, processes=True) as running:
        yield running


def test_an_adaptive_cluster_that_has_no_worker_yet(data, alone):
    with local_cluster(0, processes=False) as idle:
        setting = dask.config.set({"distributed.scheduler.no-workers-timeout": "1s"})
        with setting, pytest.raises(onnxce.InputError, match="no workers for 1 s"):
            onnxce.evaluate(MODEL, data, batch_size=BATCH, scheduler=idle.scheduler_address)
        idle.adapt(minimum=0, maximum=1)
        assert figures(onnxce.evaluate(MODEL, data, batch_size=BATCH, scheduler=idle.scheduler_address)) == alone


def test_local_workers(data, alone, tmp_path):
    assert figures(onnxce.evaluate(MODEL, data, batch_size=BATCH, workers=2, save_rows=tmp_path / "rows.npy")) == alone
    assert (tmp_path / "rows.npy").read_bytes() == data[0].with_name("rows.npy").read_bytes()


def test_a_cluster(data, alone, cluster):
    assert figures(onnxce.evaluate(MODEL, data, batch_size=BATCH, scheduler=cluster.scheduler_address)) == alone


def test_a_cluster_that_loses_a_worker(data, alone, cluster):
    with Client(cluster, set_as_default=False) as client:
        victims = list(client.run(os.getpid).values())[:1]

    def kill_in_mid_run(done, total):
        if done > total / 4 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    result = onnxce.evaluate(
        MODEL, data, batch_size=BATCH, scheduler=cluster.scheduler_address, progress=kill_in_mid_run
    )
    assert figures(result) == alone and not victims


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_a_cluster_keeps_no_session_after_the_job(data, cluster, ending):
    def sessions():
        gc.collect()
        return sum(type(each).__name__ == "InferenceSession" for each in gc.get_objects())

    def progress(done, total):
        if done and not during:
            during.append(sum(client.run(sessions).values()))
            if ending:
                raise ending

    during = []
    with Client(cluster, set_as_default=False) as client:
        with suppress(KeyboardInterrupt):
            onnxce.evaluate(MODEL, data, batch_size=32, scheduler=cluster.scheduler_address, progress=progress)
        assert during[0]
        wait_until(lambda: not any(client.run(sessions).values()))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_worker_without_the_provider_or_the_files(data, cluster, tmp_path):
    with pytest.raises(onnxce.ProviderError, match=r"worker \d+ on .*'acme' is not available"):
        onnxce.evaluate(MODEL, data, provider="acme", scheduler=cluster.scheduler_address)
    vanishing = tmp_path / "vanishing.npz"
    vanishing.write_bytes(data[0].read_bytes())
    with pytest.raises(ValueError, match=r"worker \d+ on .*vanishing\.npz: no such file"):
        onnxce.evaluate(MODEL, vanishing, scheduler=cluster.scheduler_address, progress=lambda *_: vanishing.unlink())


@pytest.mark.parametrize("command", ["perplexity", "compare"])
def test_language_models_every_way(cluster, tmp_path, command):
    text = (DIGITS / "train.py").read_text()
    (tmp_path / "text.txt").write_text(text * 6)
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text * size}) for size in (1, 3, 2)))
    save_tokenizer(tmp_path, text)
    baseline, *models = (save(language_model(head), tmp_path / f"{head}.onnx") for head in ("matmul", "int8", "nbits"))

    def run(**options):
        if command == "perplexity":
            return figures(onnxce.perplexity(models[0], tmp_path / "text.txt", baseline=baseline, **options))
        result = onnxce.compare(baseline, models, text=tmp_path / "text.jsonl", documents=True, max_kl=1, **options)
        return result.passed, list(map(figures, [result.baseline, *result.candidates]))

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "state.json", progress=interrupt)
    assert (
        run() == run(workers=2) == run(scheduler=cluster.scheduler_address) == run(checkpoint=tmp_path / "state.json")
    )


def start(data, folder, *flags):
    flags = ["--batch-size", BATCH, "--checkpoint", "state.json", "--save-rows", "rows.npy", "--json", *flags]
    return start_command("eval", MODEL, *data, *flags, cwd=folder)


def test_ctrl_c_is_quiet_while_the_workers_start(data, tmp_path):
    def is_importing(child):
        with suppress(psutil.Error):
            return "--multiprocessing-fork" in child.cmdline() and any("numpy" in m.path for m in child.memory_maps())

    process = start(data, tmp_path, "--workers", 2)
    while sum(bool(is_importing(child)) for child in psutil.Process(process.pid).children()) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130 and b"Traceback" not in errors


def start_and_wait_for_progress(data, folder, *flags):
    process = start(data, folder, *flags)
    state = folder / "state.json"
    while not (state.exists() and json.loads(state.read_text())["state"]["shards"] > 1):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("stop", "flags"), [("SIGKILL", []), ("SIGKILL", ["--workers", 2]), ("SIGINT", ["--workers", 2])]
)
def test_a_stopped_run_leaves_no_process_and_resumes(cli, data, alone, tmp_path, stop, flags):
    process, children = start_and_wait_for_progress(data, tmp_path, *flags)
    if stop == "SIGINT":
        os.killpg(process.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
    else:
        process.kill()
    _, errors = process.communicate(timeout=60)  # Returns once every process that holds the pipes is gone.
    assert process.returncode == (130 if stop == "SIGINT" else -signal.SIGKILL) and b"Traceback" not in errors
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=3)[1])
    assert not (tmp_path / "rows.npy").exists()

    flags = ["--batch-size", BATCH, "--checkpoint", "state.json", "--save-rows", "rows.npy", "--json"]
    resumed = cli("eval", MODEL, *data, *flags).json
    assert 0 < resumed["resumed_rows"] < ROWS and figures(resumed) == alone
    assert (tmp_path / "rows.npy").read_bytes() == data[0].with_name("rows.npy").read_bytes()


@pytest.mark.parametrize("stop", ["a worker dies", "Ctrl-C"])
def test_no_hang_in_the_middle_of_a_large_result(tmp_path, stop):
    shape = (400, 2, 256, 256)  # Each shard's losses are 4 MiB, far more than a pipe holds.
    np.savez_compressed(tmp_path / "data.npz", x=np.zeros(shape, "i1"), label=np.zeros((400, 256, 256), "i1"))
    model = save(identity(["n", *shape[1:]]), tmp_path / "m.onnx")
    flags = ["--axis", 1, "--batch-size", 1, "--workers", 2, "--save-rows", "rows.npy", "--checkpoint", "state.json"]
    process = start_command("eval", model, "data.npz", *flags, cwd=tmp_path)

    def are_blocked():
        before = [worker.cpu_times() for worker in workers]
        time.sleep(0.5)
        return before == [worker.cpu_times() for worker in workers]

    try:
        wait_until((tmp_path / "state.json").exists, 120)
        process.send_signal(signal.SIGSTOP)  # It stops reading, so its workers stop in the middle of a result.
        workers = [
            each for each in psutil.Process(process.pid).children() if "--multiprocessing-fork" in each.cmdline()
        ]
        wait_until(are_blocked)
        if stop == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            for worker in workers:
                worker.kill()
        process.send_signal(signal.SIGCONT)
        _, errors = process.communicate(timeout=30)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert b"Traceback" not in errors and not (tmp_path / "rows.npy").exists()
    assert process.returncode == 130 if stop == "Ctrl-C" else process.returncode == 2 and b"went away" in errors


def test_a_checkpoint_from_another_job_is_refused(cli, tmp_path):
    def run(seed=0, rows=8, *flags):
        np.savez("data.npz", x=np.ones((rows, 6)), label=np.zeros(rows, int))
        return cli(
            "eval",
            save(classifier(seed=seed), tmp_path / "m.onnx"),
            "data.npz",
            "--checkpoint",
            "c",
            "--json",
            *flags,
        )

    first, stored = run().json, (tmp_path / "c").read_text()
    assert figures(run().json) == figures(first)
    assert run(1).refused("another job", "model")
    assert run(0, 9).refused("another job", "data")
    assert run(0, 8, "--label-smoothing", 0.1).refused("another job", "label_smoothing")
    assert (tmp_path / "c").read_text() == stored
    for content, words in [
        (stored[:100], "cannot be read"),
        ('{"my": "notes"}', "not an onnxce checkpoint"),
        (stored.replace('"format_version": 2', '"format_version": 3'), "format version 3"),
        (stored.replace('"count": 8.0', '"count": 9.0'), "damaged"),
    ]:
        (tmp_path / "c").write_text(content)
        assert run().refused(words) and (tmp_path / "c").read_text() == content


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 2}, "as files"),
        ({"workers": 0}, "at least 1"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "no --workers"),
        ({"provider": ["cuda:0", "cuda:1"], "workers": 1}, "2 devices"),
        ({"provider": ["cpu", "qnn"]}, "share one provider"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        onnxce.evaluate(MODEL, dict(np.load(DIGITS / "test.npz")), **options)
