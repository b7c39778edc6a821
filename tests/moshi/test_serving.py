"""The server, on loopback, with small random models."""

import asyncio
import contextlib
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
import weakref

import aiohttp
import msgpack
import numpy as np
import pytest
import sphn
from aiohttp.test_utils import TestClient, TestServer

from numbamm.cli import main
from numbamm.moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState, MoshiLm
from numbamm.moshi.serving import app, engine
from tests.moshi.cases import converse
from tests.moshi.test_run import CODEC, model
from tests.moshi.test_transcribe import script, stt_model

ASR, CHAT = "/api/asr-streaming", "/api/chat?text_seed=1&audio_seed=2&format=pcm"
PCM = np.random.default_rng(0).uniform(-0.5, 0.5, 400).astype(np.float32)  # 20 frames


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    stt, moshi = map(tmp_path_factory.mktemp, ["stt", "moshi"])
    return {"stt": stt_model(stt), "moshi": model(moshi, "moshi")}


@pytest.fixture
def serving(folders):
    """Runs `test(client, lm)` against a new server."""

    def run(name, test, slots=3, key=None):
        lm = MoshiLm.load(folders[name])
        mimi = Mimi.load(CODEC, lm._stored.architecture.codebooks)
        made = app.make_app(lm, mimi, GenerateConfig.for_model(lm), slots, key)

        async def session():
            async with TestClient(TestServer(made)) as client, asyncio.timeout(600):
                await test(client, lm)

        asyncio.run(session())

    return run


async def chat(client, pcm=PCM, pieces=7):
    """The text and the audio that come back."""
    async with client.ws_connect(CHAT) as socket:
        assert await socket.receive_bytes() == b"\0"
        for piece in np.array_split(pcm, pieces):
            await socket.send_bytes(b"\1" + piece.tobytes())
        found = {1: b"", 2: b""}
        while len(found[1]) < 4 * (len(pcm) - 20):
            message = await socket.receive_bytes()
            found[message[0]] += message[1:]
    return found[2].decode(), np.frombuffer(found[1], np.float32).tolist()


async def refusal(client, path, *messages):
    async with client.ws_connect(path) as socket:
        with contextlib.suppress(ConnectionError):
            for message in messages:
                await (socket.send_str if isinstance(message, str) else socket.send_bytes)(message)
        *_, last = [message.data async for message in socket]
    if path == ASR:
        return msgpack.unpackb(last)["message"]
    assert last[0] == 5
    return last[1:].decode()


def test_chats_at_once_and_in_turn_each_get_what_the_library_gives(serving):
    async def test(client, lm):
        samplers, mimi = (
            (LogitsProcessor(0.7, 25, 1), LogitsProcessor(0.8, 250, 2)),
            Mimi.load(CODEC, 2),
        )
        state = MoshiGenState(None, *samplers, GenerateConfig.for_model(lm))
        audio = mimi.decode(np.transpose(converse(lm, state, mimi.encode(PCM).T))).tolist()
        first, _, third = await asyncio.gather(
            chat(client), chat(client, -PCM), chat(client, PCM, 1)
        )
        for text, spoken in first, third, await chat(client):
            assert spoken == audio
            assert text.startswith(lm.decode_text(state.text_tokens()[:-1]))

    serving("moshi", test)


def test_a_chat_in_opus(serving):
    async def test(client, _):
        writer, reader, heard = sphn.OpusStreamWriter(24000), sphn.OpusStreamReader(24000), 0
        async with client.ws_connect("/api/chat") as socket:
            for _ in range(3):
                await socket.send_bytes(b"\1" + writer.append_pcm(np.resize(PCM, 1920)))
            while heard < 1920:
                if (message := await socket.receive_bytes())[0] == 1:
                    heard += len(reader.append_bytes(message[1:]))

    serving("moshi", test)


def test_words_steps_and_markers(serving, monkeypatch):
    async def test(client, lm):
        script(monkeypatch, lm, {0.01: "quick", 0.03: "fox"}, late=120)
        async with client.ws_connect(ASR, headers={"kyutai-api-key": "public_token"}) as socket:
            audio = {"type": "Audio", "pcm": [0.0] * 1200}
            for message in audio, {"type": "Marker", "id": 7}, audio, audio:
                await socket.send_bytes(msgpack.packb(message))
            found = []
            while not found or found[-1]["type"] != "Marker":
                found.append(msgpack.unpackb(await socket.receive_bytes()))
        assert [message for message in found if message["type"] != "Step"] == [
            {"type": "Ready"},
            {"type": "Word", "text": "quick", "start_time": 0.01},
            {"type": "EndWord", "stop_time": 0.03},
            {"type": "Word", "text": "fox", "start_time": 0.03},
            {"type": "Marker", "id": 7},
        ]
        assert (found[-2]["step_idx"], len(found[-2]["prs"]) > 0) == (60 + 120, True)

    serving("stt", test)


def test_each_bad_client_is_told_why_and_harms_no_other(serving, monkeypatch):
    async def test(client, _):
        expected = await chat(client)
        for path, message, words in [
            (CHAT, "text", "must be binary"),
            (CHAT, b"", "must begin with"),
            (CHAT, b"\1abc", "multiple"),
            (CHAT, b"\1" + np.float32([np.nan] * 50).tobytes(), "finite"),
            (CHAT, b"\1" + bytes(4 * 24001), "more than 1 s"),
            ("/api/chat", b"\1" + b"x" * 200_000, "."),
            ("/api/chat?text_temperature=1e30", b"\6", "text_temperature must be"),
            ("/api/chat?pad_mult=nan", b"\6", "pad_mult must be"),
            (ASR, b"\x80", "speech-to-text"),
        ]:
            said, result = await asyncio.gather(refusal(client, path, message), chat(client))
            assert re.search(words, said)
            assert result == expected
        async with client.ws_connect(CHAT) as socket:
            with contextlib.suppress(ConnectionError):
                await socket.send_bytes(bytes(app.MOST_MESSAGE_BYTES + 1))
            assert len([message async for message in socket]) <= 2
        assert await chat(client) == expected

    monkeypatch.setattr(engine, "MOST_QUEUED_SECONDS", 1)
    serving("moshi", test)


def test_malformed_messagepack(serving):
    async def test(client, _):
        wrong = (
            [1],
            {"type": "Audio", "pcm": ["1"]},
            {"type": "Audio", "pcm": [[0.0]]},
            {"type": "Marker"},
        )
        for message in b"\xc1", b"\x91" * 9000, b"\x80\x80", *map(msgpack.packb, wrong):
            assert await refusal(client, ASR, message)
        assert await refusal(client, ASR, msgpack.packb({"type": "OggOpus", "data": [300]}))

    serving("stt", test)


@pytest.mark.parametrize("last", [b"\6", b"\7"], ids=["closed", "refused"])
def test_caches_are_freed_without_the_garbage_collector(serving, monkeypatch, last, caplog):
    held, join = weakref.WeakSet(), engine.Engine.join

    def watch(self, conversation):
        held.update([conversation.state, conversation.stream, conversation.voice])
        join(self, conversation)

    async def test(client, _):
        await chat(client)  # compiling makes cycles of its own
        monkeypatch.setattr(engine.Engine, "join", watch)
        async with client.ws_connect(CHAT) as socket:
            await socket.send_bytes(b"\1" + np.tile(PCM, 50).tobytes())
            for _ in range(3):
                await socket.receive_bytes()
            assert len(held) == 3
            await socket.send_bytes(last)
            while last == b"\7" and (await socket.receive_bytes())[0] != 5:
                pass
        await chat(client, PCM[:60], 1)
        for _ in range(100):
            await asyncio.sleep(0.05 * bool(held))
        assert not held

    gc.disable()
    try:
        serving("moshi", test)
    finally:
        gc.enable()
    assert "a step failed" not in caplog.text


def test_slots_are_limited_and_a_silent_client_loses_its_own(serving, monkeypatch):
    async def test(client, _):
        async with client.ws_connect(CHAT) as silent:
            await silent.receive_bytes()
            assert "all 1 slots" in await refusal(client, CHAT)
        await asyncio.sleep(0.1)
        await chat(client)
        await asyncio.sleep(0.1)
        monkeypatch.setattr(app, "IDLE_SECONDS", 0.05)
        assert "no audio has come" in await refusal(client, CHAT)

    serving("moshi", test, slots=1)


def test_a_client_that_does_not_read_sits_out(folders):
    lm, mimi = MoshiLm.load(folders["moshi"]), Mimi.load(CODEC, 2)
    running, greedy = engine.Engine(lm, mimi, 2), LogitsProcessor(0)
    for messages in [b"x"], []:
        state = MoshiGenState(None, greedy, greedy, GenerateConfig.for_model(lm))
        running.join(each := engine.Conversation(state, mimi, lambda _, sent=messages: sent))
        each.receive(np.zeros(100 * 20))

    async def drain():
        while await running._tick():
            pass

    asyncio.run(drain())
    assert [each.state.step_idx() for each in running.conversations] == [64, 100]


def test_a_reply_that_fails_ends_only_its_own_conversation(folders):
    lm, mimi = MoshiLm.load(folders["moshi"]), Mimi.load(CODEC, 2)
    running, greedy = engine.Engine(lm, mimi, 2), LogitsProcessor(0)
    for reply in lambda _: 1 / 0, lambda _: [b"x"]:
        state = MoshiGenState(None, greedy, greedy, GenerateConfig.for_model(lm))
        running.join(each := engine.Conversation(state, mimi, reply))
        each.receive(np.zeros(20))
    asyncio.run(running._tick())
    sent = [each.outbox.get_nowait() for each in running.conversations]
    assert [*map(type, sent)] == [engine.Refusal, bytes]


@pytest.mark.parametrize(
    ("key", "query", "headers", "status"),
    [
        (None, "", {"Origin": "http://evil.example"}, 403),
        (None, "", {"Origin": "null"}, 403),
        (None, "", {"Origin": "http://127.0.0.1:1"}, 403),
        (None, "", {"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ("secret", "", {}, 401),
        ("secret", "&auth_id=%C3%A9", {}, 401),
        ("secret", "&auth_id=secret", {"Origin": "http://evil.example"}, 403),
        ("secret", "&auth_id=secret", {"Host": "server.example"}, 101),
        ("secret", "", {"kyutai-api-key": "secret"}, 101),
    ],
)
def test_who_may_connect(serving, key, query, headers, status):
    async def test(client, _):
        try:
            async with client.ws_connect(CHAT + query, headers=headers):
                assert status == 101
        except aiohttp.WSServerHandshakeError as error:
            assert error.status == status  # noqa: PT017

    serving("moshi", test, key=key)


def test_any_address_but_loopback_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("NUMBAMM_SERVER_KEY", raising=False)
    monkeypatch.setattr(app, "listen", pytest.fail)
    for host in "0.0.0.0", "", "::":
        assert main(["moshi", "serve", "--model", "./absent", "--host", host]) == 1
        assert "set a key" in capsys.readouterr().err


def test_it_says_when_it_cannot_keep_up(serving, monkeypatch, caplog):
    async def test(client, _):
        await chat(client, np.tile(PCM, 2))
        assert (await (await client.get("/api/build_info")).json())["load"] > 1

    encode = engine.encode_input
    monkeypatch.setattr(engine, "encode_input", lambda *given: time.sleep(0.002) or encode(*given))
    serving("moshi", test)
    assert caplog.text.count("can't keep up") == 1


@pytest.mark.slow
def test_memory_is_flat_over_200_connections(serving):
    async def test(client, _):
        sizes = []
        tracemalloc.start()
        try:
            for count in 5, 200:
                for _ in range(count):
                    async with aiohttp.ClientSession(client.make_url("/")) as own:
                        await chat(own, PCM[:60], 1)  # a test client would keep each socket
                await asyncio.sleep(0.5)  # for the server to finish with the last
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
        assert sizes[1] - sizes[0] < 200 * 5000  # a conversation's caches take over 100 kB

    serving("moshi", test)


@contextlib.contextmanager
def command(folder):
    """The real command's address."""
    options = "--model", folder, "--mimi", CODEC, "--port", 0
    line = [sys.executable, "-m", "numbamm", "moshi", "serve", *map(str, options)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stderr.readline())[0]
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_chromium_with_a_fake_microphone(folders, tmp_path):
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
        "--remote-debugging-port=0",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    line = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "about:blank"]

    async def drive(debugger, address, stop_server):
        async with aiohttp.ClientSession() as http, asyncio.timeout(600):
            page = await (await http.put(f"http://{debugger}/json/new?{address}")).json()
            async with http.ws_connect(page["webSocketDebuggerUrl"]) as socket:

                async def until(expression):
                    call = {"expression": expression, "userGesture": True, "returnByValue": True}
                    while True:
                        await socket.send_json(
                            {"id": 1, "method": "Runtime.evaluate", "params": call}
                        )
                        answer = json.loads(await socket.receive_str())
                        if value := answer.get("result", {}).get("result", {}).get("value"):
                            return value
                        await asyncio.sleep(0.1)

                await until("document.querySelector('#state').textContent == 'Ready to talk'")
                await until("document.querySelector('button').click() || true")
                await until("state.textContent == 'Listening and speaking' && words.textContent")
                assert await until("words.children.length + 1") == 1
                stop_server()
                assert "lost" in await until(
                    "state.textContent == 'Stopped' && problem.textContent"
                )

    with (
        contextlib.ExitStack() as server,
        subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as browser,
    ):
        try:
            address = server.enter_context(command(folders["moshi"]))
            debugger = next(
                found[1] for text in browser.stderr if (found := re.search(r"ws://([^/]+)", text))
            )
            asyncio.run(drive(debugger, address, server.close))
        finally:
            browser.terminate()
