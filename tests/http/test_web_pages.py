"""What a browser would send for a web page, by the headers alone."""

from contextlib import closing

import pytest

import clinfer
from clinfer_server.serving.http.browsers import BrowserPolicy
from tests.http.calls import call, connect, receive, request, send
from tests.http.conftest import PAGE

RELU = "/v2/models/relu/infer"
UNLOAD = "/v2/repository/models/relu/unload"


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "a.localhost", "[::1]:80", "models.example:8"])
def test_the_server_answers_to_its_own_names(served, host):
    assert call(served, "/v2", headers={"Host": host}).status == 200


@pytest.mark.parametrize("host", ["page.example", "localhost.page.example:1", "127.0.0.1.page.example", ""])
def test_a_name_that_was_pointed_at_this_machine_is_refused(served, host):
    answer = call(served, "/v2/models/relu", headers={"Host": host})
    assert answer.status == 403
    assert "--allow-host" in answer.json["error"]
    with closing(connect(served.metrics_url)) as connection:
        send(connection, "/metrics", headers={"Host": host})
        assert receive(connection).status == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": f"{PAGE}.page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Mode": "no-cors", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain;charset=UTF-8"}, 415),
        ({"Content-Type": "multipart/form-data; boundary=x"}, 415),
    ],
)
def test_another_page_changes_nothing(served, headers, status):
    answer = call(served, UNLOAD, b"{}", headers)
    assert answer.status == status
    assert "Access-Control-Allow-Origin" not in answer.headers
    assert call(served, "/v2/models/relu/ready").status == 200


def test_an_allowed_page_reads_answers_and_errors(served):
    asked = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization,content-type"}
    preflight = call(served, RELU, headers=asked, method="OPTIONS")
    assert preflight.status == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    answers = [call(served, RELU, body, {"Origin": PAGE}) for body in (request([1]), {})]
    assert [answer.status for answer in answers] == [200, 400]
    assert {answer.headers["Access-Control-Allow-Origin"] for answer in (preflight, *answers)} == {PAGE}
    assert call(served, RELU, headers={"Origin": "https://page.example"}, method="OPTIONS").status == 403


def test_no_origin_is_allowed_by_default():
    with pytest.raises(clinfer.PermissionDeniedError, match="--allow-origin"):
        BrowserPolicy().check_origin({"Origin": "http://localhost:3000"})


@pytest.mark.parametrize("origin", ["localhost:3000", "http://localhost:3000/", "https://*.example", "null"])
def test_an_origin_that_no_browser_sends_is_refused_at_the_start(origin):
    with pytest.raises(clinfer.InvalidArgumentError, match="a scheme and a host"):
        BrowserPolicy(origins=frozenset([origin]))
