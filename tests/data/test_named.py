import hashlib
import http.server
import threading
from functools import partial

import pytest

from squad_job.data.reading import datasets
from squad_job.errors import InputError


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv(datasets.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}")
    yield folder
    server.shutdown()
    server.server_close()


def test_a_missing_file_is_downloaded(site, tmp_path, monkeypatch):
    (site / "dev-v2.0.json").write_bytes(b"content")
    monkeypatch.setitem(datasets.SHA256, "dev-v2.0.json", hashlib.sha256(b"content").hexdigest())
    assert datasets.named_file("debug", "train", tmp_path) == tmp_path / "squad_data" / "dev-v2.0.json"
    assert (tmp_path / "squad_data" / "dev-v2.0.json").read_bytes() == b"content"


def test_the_official_bytes_pass_the_check(site, tmp_path, real_data):
    (site / "dev-v1.1.json").symlink_to(real_data / "squad" / "dev-v1.1.json")
    assert datasets.named_file("squadv1", "dev", tmp_path).stat().st_size == 4_854_279


def test_a_wrong_download_is_not_kept(site, tmp_path):
    (site / "dev-v1.1.json").write_text("<html>Please log in</html>")
    with pytest.raises(InputError, match="wrong sha256"):
        datasets.named_file("squadv1", "dev", tmp_path)
    assert list((tmp_path / "squad_data").iterdir()) == []


def test_without_the_site_the_error_says_which_file_goes_where(site, tmp_path):
    with pytest.raises(InputError) as error:
        datasets.named_file("squadv2", "train", tmp_path)
    for name in ("train-v2.0.json", "dev-v2.0.json"):
        assert f"{datasets.OFFICIAL_SITE}/{name} -> {tmp_path}/squad_data/{name}" in str(error.value)


def test_a_file_that_is_present_is_used_as_it_is(site, tmp_path):
    (tmp_path / "squad_data").mkdir()
    (tmp_path / "squad_data" / "dev-v1.1.json").write_text("mine")
    assert datasets.named_file("squadv1", "dev", tmp_path).read_text() == "mine"
