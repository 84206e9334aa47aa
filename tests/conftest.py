import pytest
import tiny
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny checkpoint on disk, under a name that would mislead a guess at its architecture."""
    folder = tmp_path_factory.mktemp("gemma-llama")
    tiny.checkpoint("mistral").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
