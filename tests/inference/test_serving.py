"""A real server in its own process, with real clients."""

import http.client
import json
import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import uvicorn
from hypothesis import assume, given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from squad_job import Collection, Config, InputError, Predictor, cli
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.predictor import Call, replies_to
from squad_job.inference.run_windows import Workers
from squad_job.inference.runner import Runner
from squad_job.inference.serving import batching
from squad_job.inference.serving.access import Access
from squad_job.inference.serving.app import make_app
from squad_job.inference.serving.batching import CallQueue, OverBudget, count_tokens, work_within
from tests import tiny
from tests.browser import chromium, resize, texts_of
from tests.documents import PARAGRAPHS, write_lines, write_pdf
from tests.harness import free_ports, python, wait_until

PAIR = {"question": "Who pays?", "context": "Members pay at the pier."}
SLOW = {"inputs": {"question": "Who pays?", "context": "Members pay at the pier. " * 6000}}
CREEPING = {"max_seq_len": 128, "doc_stride": 116, "max_question_len": 6, "max_answer_len": 128, "top_k": 2}
# The real command, with limits that a test can wait for, and a model that takes `pause` seconds for each window.
HURRIED = """
import itertools, time
from squad_job import cli
from squad_job.inference.runner import Runner
from squad_job.inference.serving import app
app._IDLE_SECONDS, app._STOP_SECONDS, app._LAST_REPLY_SECONDS = {idle}, 0.2, 1
run, pauses = Runner.run, itertools.chain([0], itertools.repeat({pause}))  # The first window is the warm-up.
Runner.run = lambda *arguments, **options: time.sleep(next(pauses)) or run(*arguments, **options)
cli.main()
"""


class Server:
    def __init__(self, process):
        self.process = process
        lines = iter(process.stderr.readline, "")
        self.url = next(found[0] for line in lines if (found := re.search(r"http://\S+", line)))
        self.log = []  # It is read all the time, as a full pipe would stop the server.
        threading.Thread(target=self._read_log, args=[lines], daemon=True).start()
        self.port = int(self.url.rpartition(":")[2])

    def _read_log(self, lines):
        with suppress(ValueError):  # The pipe has been closed.
            for line in lines:
                self.log.append(line)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, body, path="/invocations", method="POST", headers=()):
        body = json.dumps(body) if isinstance(body, dict) else body
        (connection := self.connect()).request(method, path, body, dict(headers))
        return connection

    def ask(self, *arguments, **options):
        return reply_to(self.send(*arguments, **options))

    def open_connections(self):
        return sum(each.status != psutil.CONN_LISTEN for each in psutil.Process(self.process.pid).net_connections())

    def client_that_never_reads(self):
        """Asks for far more than the system's buffers hold."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", self.port))
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1500)
        client.recv(1, socket.MSG_PEEK)
        return client


def reply_to(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@contextmanager
def serving(*words, program=("-m", "squad_job"), **options):
    command = [sys.executable, *program, "serve", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(exported):
    flags = ["--max_body_bytes", 200_000, "--max_tokens", 100_000, "--allowed_hosts", "QA.example.com"]
    with serving("--model", exported.output, "--port", 0, *flags) as started:
        yield started


def hurried(exported, *flags, idle=1000, pause=0):
    program = ("-c", HURRIED.format(idle=idle, pause=pause))
    return serving("--model", exported.output, "--port", 0, *flags, program=program)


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
        assert list(clients.map(ask, range(len(asked)))) == [
            learnt.result("eval_predictions.json")[id_] for id_, *_ in asked
        ]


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
        ({"inputs": PAIR | {"context": "- " * 90_000}}, 413, "budget of 100,000 (--max_tokens)"),
        ({"inputs": {"question": ["Who?"] * 900, "context": "-" * 200}}, 413, "--max_tokens"),
        ({"inputs": PAIR | {"context": "pay " * 4000}, "parameters": CREEPING}, 413, "Lower doc_stride"),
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


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "elsewhere.test"}, 403),
        ({"Host": "elsewhere.test:80", "Origin": "http://elsewhere.test:80", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.elsewhere.test"}, 403),
        ({"Host": "localhost.elsewhere.test"}, 403),
        ({"Host": "elsewhere.test@localhost"}, 403),
        ({"Host": "localhost/.elsewhere.test"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "https://elsewhere.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"}, 200),  # as through a tunnel
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "qa.example.com", "Origin": "http://qa.example.com:81"}, 200),  # as through proxies
        ({"Origin": "https://proxy.example.com", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
    ids=str,
)
def test_other_sites_and_other_hosts_are_refused(server, headers, status):
    assert server.ask({"inputs": PAIR}, headers=headers)[0] == status
    assert server.ask(None, "/ping", "GET", headers=headers)[0] == status


def test_idle_connections_are_dropped_but_not_one_that_waits_for_its_answer(exported):
    with hurried(exported, idle=1, pause=2.5) as server:
        waiting = server.send({"inputs": PAIR})
        silent, trickling = (socket.create_connection(("127.0.0.1", server.port)) for _ in range(2))
        trickling.sendall(b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\nGET /pi")
        with silent, trickling, server.client_that_never_reads():
            assert reply_to(waiting)[0] == 200
            wait_until(lambda: server.open_connections() == 0, 30)


def test_a_stop_waits_neither_for_a_client_that_never_reads_nor_for_a_long_request(exported):
    with hurried(exported, pause=0.2) as server:
        long = server.send(SLOW)
        with server.client_that_never_reads():
            assert server.ask({"inputs": PAIR})[0] == 200
            server.process.send_signal(signal.SIGTERM)
            assert reply_to(long) == (503, {"error": "The server is stopping. Try again."})
            assert server.process.wait(30) == 143


def test_a_request_whose_client_has_gone_gives_up_its_place(exported):
    """Each of the long requests would take minutes."""
    with hurried(exported, "--max_queue", 1, pause=0.2) as server:
        abandoned = [server.send(SLOW) for _ in range(2)]
        wait_until(lambda: server.ask({"inputs": []})[0] == 503 or abandoned.append(server.send(SLOW)), 30)
        for each in abandoned:
            each.close()
        wait_until(lambda: server.ask({"inputs": PAIR})[0] == 200, 30)


def queue_for(predictor):
    return CallQueue(predictor._model, max_waiting=8, max_tokens=10**6)


def test_waiting_calls_are_answered_together_and_one_fault_fails_no_other(exported, monkeypatch):
    calls, sizes, busy = queue_for(Predictor(exported.output, doc_stride=60)), [], threading.Event()

    def counted(model, examples, changes):
        sizes.append(len(examples))
        busy.wait()
        return replies_to(model, examples, changes)

    monkeypatch.setattr(batching, "replies_to", counted)
    first = calls.submit(Call.of(PAIR, {}))
    wait_until(lambda: sizes)
    no_room = PAIR | {"question": "who " * 60}
    waiting = (PAIR, no_room, [PAIR, PAIR], [PAIR] * 3)
    alone, bad, listed, abandoned = (calls.submit(Call.of(inputs, {})) for inputs in waiting)
    wait_until(lambda: calls._short.qsize() == 4)
    abandoned.cancel()
    busy.set()
    assert [alone.result()] * 2 == listed.result() == [first.result()] * 2
    assert isinstance(bad.exception(), InputError)
    assert sizes[:2] == [1, 4]


def test_one_long_context_holds_up_no_other_call_and_all_get_the_predictors_answers(learnt, asked, monkeypatch):
    predictor, text = Predictor(learnt.output, top_k=3, skip_xla=True), " ".join(dict.fromkeys(c for *_, c in asked))
    endless, medium = ({"question": asked[0][1], "context": context} for context in (text * 30, text))
    expected = [predictor(medium), predictor(PAIR)]
    calls, batches, run = queue_for(predictor), [], Runner.run

    def slowly(runner, batch, **options):
        batches.append(batch.lengths.sum())
        time.sleep(0.05)
        return run(runner, batch, **options)

    monkeypatch.setattr(Runner, "run", slowly)
    long = calls.submit(Call.of(endless, {}))
    wait_until(lambda: batches)
    for reply, answers in zip([calls.submit(Call.of(each, {})) for each in (medium, PAIR)], expected, strict=True):
        assert reply.result() == [pytest.approx(answer, abs=1e-5) for answer in answers]
    assert long.cancel()  # It was not finished.
    begun = len(batches)
    wait_until(lambda: "call" not in {thread.name for thread in threading.enumerate()})
    assert len(batches) - begun < 10 and max(batches) <= 512


@pytest.fixture(scope="module")
def model(exported):
    return Predictor(exported.output)._model


@given(
    st.integers(1, 70), st.lists(st.integers(1, 400), min_size=1, max_size=3), st.integers(16, 128), st.integers(0, 100)
)
def test_the_budget_counts_the_tokens_that_the_windows_would_hold(model, question, contexts, length, stride):
    assume(length - 3 - min(question, 64) > stride)
    inputs = {"question": "who " * question, "context": ["pay " * each for each in contexts]}
    call = Call.of(inputs, {"max_seq_len": length, "doc_stride": stride})
    task = model.task_with(call.changes)
    assert count_tokens(task, call)[1] == task.windowing.make(call.examples).lengths.sum()


def test_the_budget_counts_beams_new_tokens_and_long_windows(tmp_path):
    settings = {"model_name_or_path": tiny.save_generator(tmp_path, "t5"), "num_beams": 4, "max_new_tokens": 100}
    model = AnsweringModel.open(Config(**settings, prompt_template="{question}{context}"), Workers())
    tokens = sum(len(model.source.tokenizer.tokenize(text)) for text in (*PAIR.values(), "{question}{context}"))
    assert work_within(1000, model, Call.of(PAIR, {})) == 4 * (tokens + 100)
    with pytest.raises(OverBudget, match="budget of 1,000"):
        work_within(1000, model, Call.of([PAIR] * 3, {}))
    with pytest.raises(OverBudget, match="max_seq_len is past this server's limit of 2,048"):
        work_within(1000, model, Call.of(PAIR, {"max_seq_len": 10**9}))


def test_the_images_entry_point_serves_sagemakers_model_with_flags_from_the_environment(exported, tmp_path):
    shutil.copytree(exported.output, tmp_path / "model")
    (port,) = free_ports(1)
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_BIND_TO_PORT": str(port)}
    environment["SQUAD_JOB_SERVE_FLAGS"] = "--top_k 2 --max_body_bytes '200'"
    with serving(program=("-m", "squad_job.platforms"), env=environment) as server:
        assert server.url == f"http://0.0.0.0:{port}"
        status, answers = server.ask({"inputs": PAIR}, headers={"Host": "model.aws.local:8080"})
        assert (status, len(answers)) == (200, 2)
        assert server.ask(b" " * 201)[0] == 413
        assert server.ask({"inputs": PAIR}, headers={"Origin": "https://elsewhere.test"})[0] == 403


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--top_k '2", "Cannot read SQUAD_JOB_SERVE_FLAGS"),
        ("--max_tokens 0", "--max_tokens is 0"),
        ("--allowed_hosts https://qa.example.com", "no host's name"),
    ],
)
def test_bad_flags_in_the_environment_are_named(monkeypatch, flags, named):
    monkeypatch.setenv("SQUAD_JOB_SERVE_FLAGS", flags)
    with pytest.raises(InputError, match=named):
        cli.dispatch(["serve", "--port", "0"])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as driver:
        resize(driver, 800, 600)
        yield driver


def put(browser, question, passage=PAIR["context"]):
    """Fills the form in, and presses Enter."""
    # The driver cannot type an emoji.
    browser.execute_script("document.getElementById('context').value = arguments[0]", passage)
    (box := browser.find_element("id", "question")).clear()
    box.send_keys(f"{question}\n")


def shown(browser, selector):
    wait_until(lambda: texts_of(browser, selector), 60)
    return texts_of(browser, selector)


def test_the_page_highlights_the_answer_and_markup_stays_text(browser, exported):
    passage = '😀😀 <img src=x onerror="document.title=1"> </textarea><b>Members</b> &amp; pay\nat the pier.'
    expected = Predictor(exported.output, handle_impossible_answer=False)("Who pays?", passage)
    with serving("--model", exported.output, "--port", 0, "--version_2_with_negative", False) as server:
        browser.get(server.url)
        put(browser, "Who pays?", passage)
        assert shown(browser, "mark") == shown(browser, ".answer") == [expected["answer"]]
        assert shown(browser, "#passage") == [passage]
        assert browser.find_elements("css selector", "img, b") == [] and browser.title == "Ask a question"
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert set(loaded) - {f"{server.url}/favicon.ico"} == {f"{server.url}/invocations"}


def test_a_browser_gets_no_answer_for_another_site_but_follows_its_link(browser, server):
    browser.get(f"http://elsewhere.test:{server.port}/")
    assert "--allowed_hosts" in browser.page_source
    form = f"<form method=post enctype=text/plain action={server.url}/invocations></form><a href={server.url}>Ask</a>"
    browser.get(f"data:text/html,{form}")
    browser.execute_script("document.forms[0].submit()")
    wait_until(lambda: "another site" in browser.page_source, 30)
    browser.get(f"data:text/html,{form}")
    browser.find_element("tag name", "a").click()
    wait_until(lambda: browser.title == "Ask a question", 30)


def test_an_error_stands_out_in_the_pages_own_words(browser, server):
    browser.get(server.url)
    put(browser, " ")
    assert shown(browser, "[role=alert]") == ["Type a question first."]
    put(browser, "Who?", "-" * 90_000)
    wait_until(
        lambda: texts_of(browser, "#error") == ["The passage is too long for this server. Try a shorter one."], 60
    )
    error, note = (
        browser.find_element("id", name).value_of_css_property("background-color") for name in ("error", "note")
    )
    assert error != note and "Reading…" not in texts_of(browser, "#note")


@pytest.fixture(scope="module")
def scripted_server():
    """The real application, around a model whose answers each test gives."""
    asked = queue.SimpleQueue()

    def submit(call):
        asked.put((call.examples[0].question, reply := Future()))
        return reply

    def start(min_confidence):
        about = {"limits": {"max_body_bytes": 10**6}, "settings": {"min_confidence": min_confidence}}
        app = make_app(SimpleNamespace(submit=submit, collection=None), about, Access(hosts=()))
        listener = socket.create_server(("127.0.0.1", 0))
        servers.append(uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none")))
        threading.Thread(target=servers[-1].run, args=[[listener]], daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    servers = []
    yield SimpleNamespace(usual=start(None), cautious=start(0.8), next_call=lambda: asked.get(timeout=30))
    for each in servers:
        each.should_exit = True


def answer(text, start, confidence, score=0.9):
    return {"answer": text, "start": start, "end": start + len(text), "score": score, "confidence": confidence}


def test_a_question_that_is_entered_during_reading_replaces_the_earlier_one(browser, scripted_server):
    browser.get(scripted_server.usual)
    put(browser, "Who pays?")
    _, earlier = scripted_server.next_call()
    assert texts_of(browser, "#note") == ["Reading…"]
    put(browser, "Where?")
    question, later = scripted_server.next_call()
    wait_until(earlier.cancelled, 30)
    assert texts_of(browser, "#note, #error") == ["Reading…"]
    later.set_result(answer("the pier", 15, 0.9))
    assert (shown(browser, ".answer"), shown(browser, "#asked"), question) == (["the pier"], ["Where?"], "Where?")


@pytest.mark.parametrize(
    ("kind", "reply", "lines"),
    [
        ("usual", answer("Members", 0, 0.99), ["Members", "Confidence 99% · Likely right"]),
        ("usual", answer("Members", 0, 0.11), ["Members", "Confidence 11% · Probably wrong"]),
        ("usual", answer("Members", 0, None), ["Members", "Score 0.90"]),
        ("usual", answer("Members", 0, None, 0.11), ["Members", "Low score 0.11"]),
        ("usual", answer("", 0, 0.69), ["No answer", "Confidence 69% · Uncertain"]),
        ("usual", [], ["No answer"]),
        ("cautious", answer("", 0, 0.85), ["No answer", "Confidence 85% · Likely right"]),
        ("cautious", answer("", 0, 0.69), ["Not sure enough to answer"]),
        ("cautious", [], ["Not sure enough to answer"]),
    ],
)
def test_the_page_says_how_sure_an_answer_is_and_gives_a_withheld_one_no_confidence(
    browser, scripted_server, kind, reply, lines
):
    browser.get(getattr(scripted_server, kind))
    put(browser, "Who?")
    scripted_server.next_call()[1].set_result(reply)
    assert shown(browser, "#answer p") == lines


def test_an_answer_deep_in_a_passage_comes_into_view_with_lines_around_it(browser, scripted_server):
    browser.get(scripted_server.usual)
    put(browser, "Who?", "Line.\n" * 200 + "Members" + "\nLine." * 200)
    scripted_server.next_call()[1].set_result(answer("Members", 1200, 0.9))
    shown(browser, "mark")
    place = "const {top, bottom} = document.querySelector(arguments[0]).getBoundingClientRect(); return [top, bottom]"
    text, box, mark = (browser.execute_script(place, each) for each in (".answer", "#passage", "mark"))
    assert 0 < text[0] < box[0] < mark[0] - 48 and mark[1] + 48 < box[1] < 600


KEY = "open-sesame-1234"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
TELESCOPE = "When was the main telescope put in?"


@pytest.fixture(scope="module")
def library(exported, tmp_path_factory):
    """A server with a key, and with documents whose text is on their second page."""
    folder = tmp_path_factory.mktemp("library")
    (folder / "docs").mkdir()
    for number, paragraph in enumerate(PARAGRAPHS[:8]):
        write_pdf(folder / "docs" / f"<b>{number}.pdf", [["Notice. " * 90], [paragraph]])
    write_lines(folder / "docs" / "scan.pdf", [None])
    flags = ["--context_file", folder / "docs", "--retrieve", 2, "--version_2_with_negative", False]
    options = {"env": os.environ | {"SQUAD_JOB_API_KEY": KEY}, "cwd": folder}
    with serving("--model", exported.output, "--port", 0, "--max_tokens", 5000, *flags, **options) as started:
        started.collection = Collection(folder / "docs")
        predictor = Predictor(exported.output, handle_impossible_answer=False)
        started.expected = predictor.across_documents(TELESCOPE, started.collection, retrieve=2)
        yield started


def test_a_question_with_no_context_is_answered_from_the_documents(library, server):
    status, (found, own) = library.ask({"inputs": [{"question": TELESCOPE}, PAIR]}, headers=WITH_KEY)
    assert status == 200 and found == pytest.approx(library.expected, abs=1e-5) and "document" not in own
    status, reply = server.ask({"inputs": {"question": TELESCOPE}})
    assert status == 400 and "context is missing" in reply["error"]
    status, reply = library.ask(
        {"inputs": {"question": [TELESCOPE] * 99}, "parameters": {"retrieve": 0}}, headers=WITH_KEY
    )
    assert status == 413 and "set retrieve" in reply["error"]


@pytest.mark.parametrize("given", [None, "", f"Bearer {KEY[:-1]}", f"Bearer {KEY}5", f"Basic {KEY}", "Bearer é", KEY])
def test_all_but_ping_and_the_page_need_the_key(library, given):
    headers = {} if given is None else {"Authorization": given}
    for path, method in [("/invocations", "POST"), ("/info", "GET"), ("/metrics", "GET"), ("/ping/../info", "GET")]:
        response = library.send(None, path, method, headers).getresponse()
        assert (response.status, response.getheader("WWW-Authenticate")) == (401, "Bearer")
    assert [library.send(None, path, "GET", headers).getresponse().status for path in ("/ping", "/")] == [200, 200]


def test_an_empty_key_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("SQUAD_JOB_API_KEY", " ")
    with pytest.raises(InputError, match="SQUAD_JOB_API_KEY is empty"):
        cli.dispatch(["serve", "--model", "none", "--port", "0"])


def test_info_describes_the_model_the_limits_and_the_documents(library, server, exported):
    (status, about), (_, other) = library.ask(None, "/info", "GET", WITH_KEY), server.ask(None, "/info", "GET")
    assert status == 200 and about["model"] == exported.output.name and KEY not in json.dumps(about)
    assert re.fullmatch("[0-9a-f]{64}", about["digest"]) and about["digest"] == other["digest"]
    assert (about["settings"]["max_seq_length"], about["settings"]["retrieve"]) == (96, 2)
    assert (about["limits"]["max_tokens"], other["limits"]["max_tokens"]) == (5000, 100_000)
    assert (about["documents"], about["left_out"]) == (8, library.collection.left_out) and "documents" not in other


def test_each_request_is_logged_and_counted_with_nothing_that_a_client_has_typed(library):
    def samples():
        text = library.send(None, "/metrics", "GET", WITH_KEY).getresponse().read().decode()
        assert "private" not in text.lower()
        found = (each for family in text_string_to_metric_families(text) for each in family.samples)
        return Counter({(each.name.removeprefix("squad_job_"), *each.labels.values()): each.value for each in found})

    before = samples()
    wait_until(lambda: library.log and "/metrics status=200" in library.log[-1], 30)
    seen = len(library.log)
    library.ask(
        {"inputs": {"question": ["private?"] * 2, "context": "private"}}, "/invocations?private", headers=WITH_KEY
    )
    library.ask({"inputs": PAIR, "parameters": {"private": 1}}, headers=WITH_KEY)
    library.ask(None, "/private", "PRIVATE", {"Authorization": "Bearer private"})
    wait_until(lambda: len(library.log) >= seen + 3, 30)
    assert [re.sub(r"^\S+Z | ms=\d+", "", line) for line in library.log[seen:]] == [
        "POST /invocations status=200 questions=2\n",
        "POST /invocations status=400 questions=0\n",
        "other other status=401 questions=0\n",
    ]
    assert KEY not in "".join(library.log)
    added = (after := samples()) - before
    assert (added["errors_total",], added["questions_total",], added["request_seconds_count", "/invocations"]) == (
        2,
        2,
        2,
    )
    assert added["requests_total", "/invocations", "200"] == 1 and dict(after)["queue_length",] == 0


def test_the_page_asks_for_the_key_and_shows_the_document_its_page_and_the_words_around(browser, library):
    def ask(key):
        for name, text in {"key": key, "question": f"{TELESCOPE}\n"}.items():
            (box := browser.find_element("id", name)).clear()
            box.send_keys(text)

    browser.get(library.url)
    assert texts_of(browser, "label") == ["Key", "Question"]
    ask("wrong")
    assert "The key is wrong" in shown(browser, "#error")[0]
    ask(KEY)
    expected = library.expected
    assert shown(browser, "mark") == shown(browser, ".answer") == [expected["answer"]]
    assert shown(browser, ".source") == [f"{expected['document']}, page {expected['page']}"]
    (around,) = shown(browser, "#passage")
    assert len(around) > 300 and around in library.collection.documents[expected["document"]].text
    assert browser.find_elements("css selector", "b") == []
