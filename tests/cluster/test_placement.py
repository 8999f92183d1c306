import pytest

from runtime.cluster import session
from runtime.cluster.placement import place
from runtime.config import Config
from runtime.errors import ConfigError


def test_a_replica_asks_for_a_card_for_each_rank():
    config, options = place(Config(dp_size=2, tp_size=2, pp_size=2), [{"CPU": 64, "GPU": 8}])
    assert (config.device, options["num_gpus"]) == ("cuda", 4)
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        place(Config(dp_size=2, device="cuda:1"), [{"CPU": 64, "GPU": 8}])


@pytest.mark.parametrize(
    ("dp_size", "cores", "threads"),
    [(2, [16], 8), (3, [16], 5), (3, [2], 1), (7, [1], 1), (3, [8, 8], 4), (2, [0, 8], 4)],
)
def test_replicas_on_the_cpu_divide_the_cores_and_all_find_a_place(dp_size, cores, threads):
    config, options = place(Config(dp_size=dp_size), [{"CPU": count} for count in cores])
    assert (config.device, config.threads) == ("cpu", threads)
    assert sum(count // options["num_cpus"] for count in cores) >= dp_size


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(session, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"radixserve\[cluster\]"), session.ray_session("auto"):
        pass
