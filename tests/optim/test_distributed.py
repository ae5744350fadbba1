from pathlib import Path

from tests.helpers import torchrun


def test_ddp_and_fsdp_match_one_process_and_resume(tmp_path):
    output = torchrun(Path(__file__).with_name("distributed_job.py"), tmp_path)
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output
