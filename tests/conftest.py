import os
import tempfile
from pathlib import Path

import judge_server
import pytest

# Set before the libraries load, and inherited by the processes that tests start.
_caches = tempfile.TemporaryDirectory()
os.environ.update(
    HF_DATASETS_CACHE=f"{_caches.name}/datasets",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
)


@pytest.fixture(autouse=True)
def own_reference_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRL_C2DPO_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data beside the checkout. It is other people's, and not part of the project."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("no ../shared/data")
    return folder


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny Llama and its chat tokenizer, saved."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with judge_server.serving() as running:
        yield running
