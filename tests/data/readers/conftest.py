import pytest
from PIL import Image


@pytest.fixture
def tree(tmp_path):
    """Write {relative path: content} and return the folder. None stands for a 100x50 image."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (100, 50), "teal").save(path)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


@pytest.fixture
def boxes(tmp_path):
    """A dataset as {image's relative path: [(class, x0, y0, x1, y1)]}."""

    def flatten(dataset):
        return {
            record["file_name"].removeprefix(f"{tmp_path}/"): [
                (dataset.class_names[a["category_id"]], *(round(v, 3) for v in a["bbox"]))
                for a in record["annotations"]
            ]
            for record in dataset.records
        }

    return flatten
