"""A real Prometheus, with the configuration in deploy/, scrapes a server under load."""

import json
import math
import re
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.deploy.programs import DEPLOY, find, free_address, running
from tests.digits import IMAGES, MODEL
from tests.servers import ServerProcess, wait_until

TOKEN = "scrape-me"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
(ALERTS,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]


@contextmanager
def under_load(server):
    done, deadline = threading.Event(), time.monotonic() + 120

    def call(shared):
        with server.connect(token=TOKEN) as client:
            network = client.network("digits")
            run = (
                network.bind({"image": (1, 1, 8, 8)}).run
                if shared
                else lambda: network.run({"image": IMAGES})
            )
            while not done.is_set() and time.monotonic() < deadline:
                run()

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, shared) for shared in (True, False, False)]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Gives the series that an expression had while the server was under load."""
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(expression, at=""):
        parameters = urllib.parse.urlencode({"query": expression, "time": at})
        with direct.open(f"http://{address}/api/v1/query?{parameters}", timeout=30) as reply:
            return json.load(reply)["data"]["result"]

    def has_samples():
        try:
            return ask("increase(clinfer_sampled_runs_total[1m]) > 0 and on () count_over_time(up[1m]) > 4")
        except OSError:
            return False  # Prometheus is starting

    with ServerProcess(MODEL, "--workers", 1, env={"CLINFER_TOKEN": TOKEN}) as server:
        (folder / "token").write_text(TOKEN)
        configuration = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
        configuration["global"]["scrape_interval"] = "250ms"
        configuration["rule_files"] = [str(DEPLOY / "prometheus" / f) for f in configuration["rule_files"]]
        (job,) = configuration["scrape_configs"]
        job["authorization"]["credentials_file"] = "token"
        target = urllib.parse.urlsplit(server.metrics_url).netloc
        job["static_configs"] = [{"targets": [target], "labels": {"namespace": "default", "pod": "one"}}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(configuration))
        options = (
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        )
        with running("prometheus", *options, cwd=folder):
            with under_load(server):
                now = wait_until(has_samples, 100)[0]["value"][0]
            yield lambda expression: ask(expression, now)


def values(series):
    return [float(each["value"][1]) for each in series]


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(query, panel):
    for target in panel["targets"]:
        expression = target["expr"].replace("$__rate_interval", "1m")
        series = query(expression.replace("$instance", "127.*").replace("$network", "digits"))
        assert series, expression
        assert all(map(math.isfinite, values(series))), series
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()


def test_the_dashboards_variables_have_values(query):
    _, *variables = DASHBOARD["templating"]["list"]
    for variable in variables:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert query(metric)[0]["metric"][label]


@pytest.mark.parametrize("rule", ALERTS["rules"], ids=lambda rule: rule["alert"])
def test_an_alert_reads_metrics_that_exist(query, rule):
    metrics = re.findall(r"\b(?:up|clinfer_\w+|process_\w+)\b", rule["expr"])
    assert metrics
    assert all(map(query, metrics))


def test_each_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alerts.yaml")
    subprocess.run([find("promtool"), "check", "rules", DEPLOY / "prometheus/alerts.yaml"], check=True)
    subprocess.run([find("promtool"), "test", "rules", cases], check=True)
    assert all(rule["alert"] in cases.read_text() for rule in ALERTS["rules"])


@pytest.mark.parametrize(("name", "most"), [("clinfer_queue_depth", 3), ("clinfer_device_use", 1)])
def test_the_autoscaler_sees_the_load(query, name, most):
    rules = yaml.safe_load((DEPLOY / "prometheus/adapter-values.yaml").read_text())["rules"]["custom"]
    (rule,) = (rule for rule in rules if rule["name"]["as"] == name)
    (found,) = query(rule["seriesQuery"])
    fields = {"Series": found["metric"]["__name__"], "LabelMatchers": 'pod="one"', "GroupBy": "pod"}
    (value,) = values(query(re.sub(r"<<\.(\w+)>>", lambda field: fields[field[1]], rule["metricsQuery"])))
    assert 0 < value < most
    assert f"name: {name} " in (DEPLOY / "kubernetes/deployment.yaml").read_text()
