"""How much memory, and how many cores, a container leaves."""

import psutil
import pytest

from engine.host import resources

MIB = 1 << 20


def write_control_groups(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/jobs/ours",
            {
                "jobs/ours/memory.max": "max",
                "jobs/ours/memory.current": 1,
                "jobs/memory.max": 300 * MIB,
                "jobs/memory.current": 250 * MIB,
                "jobs/memory.stat": f"anon 5\ninactive_file {40 * MIB}\nactive_file {10 * MIB}",
            },
        ),
        (
            "5:cpu,cpuacct:/x\n4:memory:/docker/hidden",
            {
                "memory/memory.limit_in_bytes": 300 * MIB,
                "memory/memory.usage_in_bytes": 250 * MIB,
                "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {50 * MIB}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_limit_on_any_ancestor_counts_and_the_page_cache_is_free(tmp_path, membership, files):
    write_control_groups(tmp_path, membership, files)
    own = psutil.Process().memory_info()
    expected = 100 * MIB + own.rss - getattr(own, "shared", 0)
    assert resources.available_bytes(tmp_path) == pytest.approx(expected, abs=2 * MIB)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/jobs/ours", {"jobs/ours/cpu.max": "max 100000", "jobs/cpu.max": "300 100"}, [3]),
        (
            "4:memory:/x\n5:cpuacct,cpu:/docker/hidden",
            {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
            [2],
        ),
        ("5:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, []),
    ],
    ids=["v2", "v2 ancestor", "v1", "v1 unlimited"],
)
def test_cpu_quotas(tmp_path, membership, files, expected):
    write_control_groups(tmp_path, membership, files)
    assert list(resources.cpu_quotas(tmp_path)) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 8), ([6, 2.5], 3), ([0.2], 1), ([20], 8)])
def test_there_is_a_thread_for_each_core_within_the_quota(monkeypatch, quotas, expected):
    monkeypatch.delenv("ENTRENAR_THREADS", raising=False)
    monkeypatch.setattr(resources, "cores", lambda: set(range(8)))
    monkeypatch.setattr(resources, "cpu_quotas", lambda: quotas)
    assert resources.worker_count.__wrapped__() == expected
