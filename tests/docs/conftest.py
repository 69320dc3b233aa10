import functools
import shutil
import socket

import pytest

from tests.docs.pages import ROOT


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Gives the folder of tiny models with so many layers."""
    from tests.docs import stand_in

    @functools.cache
    def folder(layers):
        path = tmp_path_factory.mktemp(f"hub-{layers}")
        stand_in.save_models(path, layers)
        return path

    return folder


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Works in a scratch folder that holds the repository's inputs, as a reader's clone does."""
    for name in ("data", "recipes", "circuits"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_PROGRESS", "0")
    monkeypatch.delenv("WORKBENCH_CACHE", raising=False)
    return tmp_path


@pytest.fixture
def shrink(checkout, stand_ins, monkeypatch):
    """Call it with an example's code. Hub names then mean tiny models, and jobs are small."""
    from tests.docs import stand_in

    def refuse(*_, **__):
        pytest.fail("The example reaches for the network. Mark it: <!-- not run: why -->", pytrace=False)

    def apply(code, folder=checkout):
        for owner in stand_ins(stand_in.layers_for(code)).iterdir():
            (folder / owner.name).symlink_to(owner)
        stand_in.reduce_sizes(monkeypatch)
        monkeypatch.setattr(socket, "getaddrinfo", refuse)

    return apply
