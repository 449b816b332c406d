"""What the metrics port answers besides /metrics."""

import urllib.error
import urllib.request

import pytest


@pytest.mark.parametrize("path", ["/", "/v2/health/ready", "/metrics/more", "/favicon.ico"])
def test_other_paths_are_not_found(server, path):
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        urllib.request.urlopen(server.metrics_url.removesuffix("/metrics") + path, timeout=30)
    refusal.value.close()


def test_a_scrape_may_have_a_query(server):
    with urllib.request.urlopen(f"{server.metrics_url}?name[]=process_open_fds", timeout=30) as reply:
        assert reply.status == 200
