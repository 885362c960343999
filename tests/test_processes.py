import json
import socket
import subprocess
import sys
from pathlib import Path

import in_processes
import pytest
import torch
from safetensors.torch import load_file
from tiny import flags, huge_model

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def a_device_for_each_process(monkeypatch):
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_two_processes_reach_the_weights_of_one(saved, tmp_path, default_kernel):
    models = saved("t5"), saved("bert"), saved("llama")
    subprocess.run(
        [sys.executable, *TORCHRUN, in_processes.__file__, *models, tmp_path], check=True, timeout=400
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = in_processes.train_all(*models, tmp_path / "alone")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, alone, atol=1e-5, rtol=0)
    assert all(change.abs().max() > 1e-3 for change in alone.values())


def test_a_whole_run_under_accelerate_launch(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]  # CPUs, if there are none
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "pprlib", "train"]
    asked = tiny | {"method": "mbrpg+ppr", "ppr_steps": 2, "batch_size": 2, "accumulation_steps": 2}
    done = subprocess.run(
        [sys.executable, *launch, *flags(asked)], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0 and done.stderr.count("Saved in") == 1, done.stderr
    assert json.loads((tmp_path / "run/results.json").read_text())["processes"] == 2


FROZEN = """
import sys, in_processes, pprlib, tiny
args = pprlib.PPRConfig(sys.argv[1], max_steps=3, mle_warmup_steps=0, use_cpu=True, **tiny.QUIET)
given = {"train_dataset": in_processes.ROWS, "processing_class": tiny.tiny_tokenizer()}
trainer = pprlib.PPRTrainer(tiny.huge_model(), args, utility=tiny.share_of_a, **given)
trainer.train()
trainer.save_model()
"""


def test_two_processes_train_all_but_the_frozen_embeddings(tmp_path):
    script = ["--no-python", sys.executable, "-c", FROZEN, tmp_path]
    subprocess.run([sys.executable, *TORCHRUN, *script], check=True, timeout=400, cwd=Path(__file__).parent)
    start, end = huge_model().state_dict(), load_file(tmp_path / "model.safetensors")
    assert [name for name in end if torch.equal(end[name], start[name])] == ["shared.weight"]


SLOW_FIRST = """
import datetime, time, torch.distributed as dist
from pprlib.core.processes import on_main
dist.init_process_group("gloo")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
assert on_main(lambda: time.sleep(3) or dist.get_rank()) == 0
dist.destroy_process_group()
"""


def test_the_others_wait_for_the_first_process_past_their_timeout(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_FIRST)
    done = subprocess.run([sys.executable, *TORCHRUN, tmp_path / "slow.py"], capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr
