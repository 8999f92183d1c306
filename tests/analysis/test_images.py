"""Request bodies with images, which are measured and never decoded."""

import pytest

from runtime import explain, simulate
from tests.support.chats import prose, text
from tests.support.pictures import data_url, png
from tests.support.vision import write_vision_case


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_vision_case(tmp_path_factory.mktemp("seeing"), "idefics3"))


def turn(seed, num_turns):
    image = {"type": "image_url", "image_url": {"url": data_url(png(seed=seed))}}
    messages = [{"role": "user", "content": [text(prose(0)), image, text(prose(1, 600))]}]
    for number in range(2, num_turns + 1):
        messages += [{"role": "assistant", "content": prose(-number)}, {"role": "user", "content": prose(number)}]
    return {"messages": messages}


@pytest.mark.slow
def test_a_changed_image_is_named_and_the_same_one_hits(model):
    same = [turn(1, 1), turn(1, 2), turn(1, 3)]
    changed = [*same[:2], turn(2, 3)]
    healthy = explain(same, model=model)
    assert (healthy.losses, healthy.breaks, healthy.notes) == ([], [], [])

    report = explain(changed, model=model)
    [loss], [place] = report.losses, report.breaks
    assert loss.block == place.block == "messages.0.content.1" and place.cause == "image"
    assert "image:" in place.old and "image:" in place.new and place.old != place.new
    assert simulate(changed, model=model).ceiling < simulate(same, model=model).ceiling
