"""A real server in its own process, with real clients."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from squad_job import InputError, Predictor
from squad_job.inference.calls import Call
from squad_job.inference.serving.batching import CallQueue
from tests.harness import free_ports, python, wait_until

PAIR = {"question": "Who pays?", "context": "Members pay at the pier."}
SLOW = {"inputs": {"question": "Who pays?", "context": "Members pay at the pier. " * 6000}}


class Server:
    def __init__(self, process):
        self.process = process
        lines = iter(process.stderr.readline, "")
        self.url = next(found[0] for line in lines if (found := re.search(r"http://\S+", line)))
        self.port = int(self.url.rpartition(":")[2])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, body, path="/invocations", method="POST"):
        (connection := self.connect()).request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        return connection

    def ask(self, *arguments):
        return reply_to(self.send(*arguments))


def reply_to(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@contextmanager
def serving(*words, module="squad_job", **options):
    command = [sys.executable, "-m", module, "serve", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(exported):
    with serving("--model", exported.output, "--port", 0, "--max_body_bytes", 200_000) as started:
        yield started


def test_it_listens_on_loopback_and_a_taken_port_is_named(server, exported):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.ask(None, "/ping", "GET")[0] == 200
    python("-m", "squad_job", "serve", "--model", exported.output, "--port", server.port).refused(server.port, "--port")


def test_sixteen_clients_at_once_get_their_own_answers(server, learnt, asked):
    def ask(number):
        _, question, context = asked[number]
        body = {"inputs": {"question": question, "context": context}, "parameters": {"top_k": 1 + number % 2}}
        status, reply = server.ask(body)
        assert status == 200
        return (reply[0] if number % 2 else reply)["answer"]

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(len(asked)))) == list(learnt.result("eval_predictions.json").values())


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xff\xff", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (PAIR, 400, "inputs"),
        ({"inputs": "Who?"}, 400, "inputs is of the type str"),
        ({"inputs": PAIR | {"question": ""}}, 400, "question is empty"),
        ({"inputs": PAIR | {"context": 5}}, 400, "context is of the type int"),
        ({"inputs": PAIR, "parameters": []}, 400, "parameters"),
        ({"inputs": PAIR, "parameter": {}}, 400, "'parameter'"),
        ({"inputs": PAIR, "parameters": {"top_k": "3"}}, 400, "top_k"),
        ({"inputs": PAIR, "parameters": {"top_k": 10**400}}, 400, "top_k"),
        ({"inputs": PAIR, "parameters": {"top_k": 101}}, 400, "top_k"),
        ({"inputs": PAIR, "parameters": {"calibration": "x.json"}}, 400, "Unknown parameter 'calibration'"),
        ({"inputs": PAIR, "parameters": {"doc_stride": 999}}, 400, "doc_stride"),
        ({"inputs": PAIR | {"question": ["Who?"] * 1001}}, 413, "1,001 questions"),
        ({"inputs": {"question": ["Who?"] * 3, "context": "x" * 90_000}}, 413, "--max_body_bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_field_and_the_server_stays_up(server, body, status, named):
    found, reply = server.ask(body)
    assert (found, named in reply["error"]) == (status, True), reply
    assert server.ask({"inputs": PAIR})[0] == 200


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 200001\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n30d41\r\n" + b" " * 200_001],
    ids=len,
)
def test_a_large_body_is_refused_without_waiting_for_its_end(server, rest):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as client:
        client.sendall(b"POST /invocations HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_a_full_queue_answers_at_once_and_sigterm_finishes_what_was_taken(exported):
    with serving("--model", exported.output, "--port", 0, "--max_queue", 1) as server, ThreadPoolExecutor(4) as clients:
        replies = [clients.submit(reply_to, server.send(SLOW)) for _ in range(4)]
        wait_until(lambda: sum(each.done() for each in replies) >= 2)
        taken = [each for each in replies if not each.done()]
        server.process.send_signal(signal.SIGTERM)
        assert {each.result()[0] for each in replies if each not in taken} == {503}
        assert {each.result()[0] for each in taken} == {200}
        assert server.process.wait(60) == 143


def test_waiting_calls_are_answered_together_and_one_fault_fails_no_other(exported, monkeypatch):
    predictor, sizes, busy = Predictor(exported.output, doc_stride=60), [], threading.Event()
    replies = predictor._replies

    def counted(examples, changes):
        sizes.append(len(examples))
        busy.wait()
        return replies(examples, changes)

    monkeypatch.setattr(predictor, "_replies", counted)
    calls = CallQueue(predictor, most_waiting=8, batch_size=8)
    first = calls.submit(Call.of(PAIR, {}))
    wait_until(lambda: sizes)
    no_room = PAIR | {"question": "who " * 60}
    alone, bad, listed = (calls.submit(Call.of(inputs, {})) for inputs in (PAIR, no_room, [PAIR, PAIR]))
    busy.set()
    assert [alone.result()] * 2 == listed.result() == [first.result()] * 2
    assert isinstance(bad.exception(), InputError)
    assert sizes[:2] == [1, 4]


def test_the_images_entry_point_serves_sagemakers_model(exported, tmp_path):
    shutil.copytree(exported.output, tmp_path / "model")
    (port,) = free_ports(1)
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_BIND_TO_PORT": str(port)}
    with serving(module="squad_job.platforms", env=environment) as server:
        assert server.url == f"http://0.0.0.0:{port}"
        assert server.ask({"inputs": PAIR})[0] == 200


@pytest.fixture
def browser(tmp_path, monkeypatch):
    from selenium import webdriver

    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("it needs chromium and chromedriver")
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    only_loopback = "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (*quiet.split(), "disable-sync", only_loopback, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={tmp_path}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def test_the_page_highlights_the_answer_and_markup_stays_text(browser, exported):
    passage = '😀😀 <img src=x onerror="document.title=1"> </textarea><b>Members</b> &amp; pay\nat the pier.'
    expected = Predictor(exported.output, handle_impossible_answer=False)("Who pays?", passage)

    def text_of(selector):
        return browser.execute_script("return document.querySelector(arguments[0])?.textContent", selector)

    with serving("--model", exported.output, "--port", 0, "--version_2_with_negative", False) as server:
        browser.get(server.url)
        # The driver cannot type an emoji.
        browser.execute_script("document.getElementById('context').value = arguments[0]", passage)
        browser.find_element("id", "question").send_keys("Who pays?\n")
        wait_until(lambda: text_of("mark"), 60)
        assert (text_of("#passage"), text_of("mark"), text_of("#answer")) == (passage, *[expected["answer"]] * 2)
        assert text_of("#note") == f"Confidence {expected['confidence']:.0%}"
        assert browser.find_elements("css selector", "img, b") == [] and browser.title == "Ask a question"
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert set(loaded) - {f"{server.url}/favicon.ico"} == {f"{server.url}/invocations"}

        browser.execute_script("document.getElementById('question').value = ' '")
        browser.find_element("tag name", "button").click()
        wait_until(lambda: "question is empty" in text_of("#note"), 60)
