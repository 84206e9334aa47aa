import huggingface_hub
import pytest
import tiny
import torch

LONGEST_FILES = ("test_study.py", "test_notebooks.py", "test_docs.py", "test_search.py", "test_resume.py")


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with one of them at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def nothing_kept(monkeypatch):
    """Tests that compare two calls need both to be computed. `test_kept.py` turns the keeping back on."""
    monkeypatch.setattr("dispersive_heads.lens.kept.MOST_KEPT_BYTES", 0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny checkpoint on disk, under a name that would mislead a guess at its architecture."""
    folder = tmp_path_factory.mktemp("gemma-llama")
    tiny.checkpoint("mistral").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Makes a folder for a commit of `owner/model` in an empty, offline cache of the Hugging Face hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def commit(branch, digit, name="owner/model"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (folder := repository / "snapshots" / (40 * digit)).mkdir(parents=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(folder.name)
        return folder

    return commit
