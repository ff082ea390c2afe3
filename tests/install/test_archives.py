"""What the wheel and the sdist hold."""

import re
import tarfile
import zipfile

from programs import ROOT, run


def sources(*folders):
    return set(run("git", "ls-files", *folders, cwd=ROOT).split())


def test_the_wheel_is_small_and_serves_every_python(wheel):
    assert wheel.stat().st_size < 30e6
    assert "-cp311-abi3-" in wheel.name


def test_the_wheel_holds_the_package_the_headers_and_the_licences(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.removeprefix("src/") for name in sources("src")} <= names
    assert {f"hopkern/{name}" for name in sources("include")} <= names
    licences = {name.rpartition("/")[2] for name in names if ".dist-info/licenses/" in name}
    assert licences == {"LICENSE", "NOTICE"}
    assert all(re.match(r"hopkern(/|-[\d.]+\.dist-info/)", name) for name in names)


def test_the_wheel_links_no_python_pytorch_or_cuda_library(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    libraries = list(tmp_path.rglob("*.so"))
    assert len(libraries) == 2
    for library in libraries:
        needed = re.findall(r"Shared library: \[(.*)\]", run("readelf", "--dynamic", library))
        assert needed
        assert not [name for name in needed if re.search("python|torch|c10|cuda|tvm", name)]


def test_the_sdist_holds_what_any_build_needs(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert sources("cmake", "csrc", "include", "src", "tests", "LICENSE", "NOTICE") <= names
    assert not [name for name in names if name.startswith((".venv/", "build/", "dist/"))]
