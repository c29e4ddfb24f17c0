"""Traces, plots and reports: written on a full disk, through links, and into pipes."""

import errno
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from drafttree import DrafttreeError, SamplingParams, Speculation
from drafttree.bench import plots, studies
from drafttree.formats.prompts import Entry

PARAMS = SamplingParams(seed=1, max_tokens=5)
EARLIER = "An earlier page."


@contextmanager
def full_disk():
    """No file can grow past a part of a page. Python ignores the signal, so the write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def is_whole_page(text):
    return '"steps": [{' in text and text.rstrip().endswith(("</script>", "</html>"))


@pytest.fixture(params=["file", "symlink", "hard link", "descriptor", "mount point", "long name"])
def earlier(request, tmp_path, monkeypatch):
    """A path to name, and the private file with an earlier page that it leads to."""
    file = tmp_path / ("x" * 255 if request.param == "long name" else "page.html")
    file.write_text(EARLIER)
    file.chmod(0o640)
    path = file
    if request.param == "symlink":
        path = tmp_path / "link.html"
        path.symlink_to(file.name)
    elif request.param == "hard link":
        path = tmp_path / "link.html"
        os.link(file, path)
    elif request.param == "descriptor":  # As /dev/stdout is, when it is redirected.
        descriptor = os.open(file, os.O_RDWR)
        request.addfinalizer(lambda: os.close(descriptor))
        path = tmp_path / "stdout"
        path.symlink_to(f"/dev/fd/{descriptor}")
    elif request.param == "mount point":

        def busy(*arguments):
            raise OSError(errno.EBUSY, "Device or resource busy")

        monkeypatch.setattr("pathlib.Path.replace", busy)
    return path, file


def test_a_full_disk_keeps_the_earlier_page(llm, earlier, tmp_path):
    path, file = earlier
    before = set(tmp_path.iterdir())
    with pytest.raises(DrafttreeError, match="Cannot write the trace"), full_disk():
        llm.generate("Hi", PARAMS, trace=path)
    assert file.read_text() == EARLIER
    assert set(tmp_path.iterdir()) == before


def test_a_full_disk_leaves_no_half_of_a_first_page(llm, tmp_path):
    with pytest.raises(DrafttreeError, match="Cannot write the trace"), full_disk():
        llm.generate("Hi", PARAMS, trace=tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("copies", [1, 10000], ids=["shorter", "longer"])
def test_a_new_page_keeps_the_links_and_the_mode(llm, earlier, copies):
    path, file = earlier
    file.write_text(EARLIER * copies)
    llm.generate("Hi", PARAMS, trace=path)
    assert path.samefile(file)
    assert is_whole_page(path.read_text())
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_link_to_a_missing_file_is_followed(llm, tmp_path):
    (tmp_path / "link.html").symlink_to("page.html")
    llm.generate("Hi", PARAMS, trace=tmp_path / "link.html")
    assert is_whole_page((tmp_path / "page.html").read_text())


def test_a_pipe_gets_the_page(llm, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        page = pool.submit(pipe.read_text)
        llm.generate("Hi", PARAMS, trace=pipe)
    assert is_whole_page(page.result())
    assert pipe.is_fifo()


PASSES = {"passes": [{"rows": 1, "seconds": 0.1}], "read_bytes_per_second": None}
LOAD = {"rows": [{"rate": 1, "contender": "auto"} | dict.fromkeys(plots.LOAD_PANELS, 1)]}
POINTS = {key: {"value": 2, "low": 1, "high": 3} for key in plots.PANELS}
STUDY = {"study": "length", "params": {"temperature": 1}, "prompts": 1, "rows": [{"method": "sd", "x": 2} | POINTS]}


@pytest.mark.parametrize(
    ("plot", "report"),
    [(plots.plot_passes, {"title": PASSES}), (plots.plot_load, LOAD), (plots.plot_study, STUDY)],
    ids=["passes", "load", "study"],
)
def test_a_full_disk_keeps_the_earlier_plot(tmp_path, plot, report):
    path = tmp_path / "plot.png"
    plot(report, path)
    picture = path.read_bytes()
    assert picture.startswith(b"\x89PNG")
    with pytest.raises(DrafttreeError, match=r"Cannot write .*plot\.png"), full_disk():
        plot(report, path)
    assert path.read_bytes() == picture


def test_a_full_disk_keeps_the_earlier_report_of_a_study(llm, tmp_path):
    settings = studies.design("length", Speculation())[:5]

    def study():
        params = SamplingParams(temperature=1.0, seed=1, max_tokens=5)
        studies.run(llm, "length", settings, [Entry(1, [5, 6])], params, tmp_path, lambda: None)

    study()
    (path,) = tmp_path.glob("*.json")
    report = path.read_bytes()
    with pytest.raises(DrafttreeError, match=r"Cannot write .*\.json"), full_disk():
        study()
    assert path.read_bytes() == report
