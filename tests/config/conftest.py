import pytest


@pytest.fixture
def config_dirs(tmp_path):
    """Writes a user's own files, as `config_dirs({"recipes/mine": TEXT})`, and gives the folder list."""

    def write(files):
        folder = tmp_path / "own: files (é) 100%"
        for name, content in files.items():
            path = folder / f"{name}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [folder]

    return write
