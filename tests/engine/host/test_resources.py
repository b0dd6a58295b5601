"""How much memory a container leaves."""

import psutil
import pytest

from engine.host import resources

MIB = 1 << 20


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
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    own = psutil.Process().memory_info()
    expected = 100 * MIB + own.rss - own.shared
    assert resources.available_bytes(tmp_path) == pytest.approx(expected, abs=2 * MIB)
