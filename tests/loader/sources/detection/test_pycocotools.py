import runpy
import sys

import pytest
from pycocotools.coco import COCO

from support.boxes import coco_content, write_coco
from support.shared import REPOSITORY


@pytest.mark.parametrize("resizing", [["--size", "128"], ["--size", "100", "--keep-ratio"]])
def test_the_delivered_boxes_score_an_ap_of_1(tmp_path, server, monkeypatch, capsys, resizing):
    content = coco_content()
    content["annotations"][3]["iscrowd"] = 1
    path = write_coco(tmp_path, content)
    assert len(COCO(path).anns) == 7
    monkeypatch.setattr(sys, "argv", ["", str(path), "--server", server, *resizing])
    runpy.run_path(str(REPOSITORY / "examples/evaluate_coco.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "AP 1.000"
