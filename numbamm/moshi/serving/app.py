"""The HTTP side: who may connect, and each connection's life."""

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import socket as sockets
import time
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

from aiohttp import WSCloseCode, WSMsgType, web

from ..._version import __version__
from ...io.files import printable
from ..config import GenerateConfig
from ..lm import MoshiLm
from ..mimi import Mimi
from .engine import Conversation, Engine, Refusal
from .protocols import Asr, Chat, Protocol

MOST_MESSAGE_BYTES = 1 << 20
IDLE_SECONDS = 30.0  # with no frame to step through, or with a client that doesn't read
_PING_SECONDS, _CLOSE_SECONDS = 20.0, 2.0
_PAGE = {"/": "page.html", "/page.js": "page.js", "/microphone.js": "microphone.js"}
_PAGE_POLICY = "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'"


def is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def listen(host: str, port: int) -> sockets.socket:
    family = sockets.AF_INET6 if ":" in host else sockets.AF_INET
    return sockets.create_server((host, port), family=family)


def serve(app: web.Application, socket: sockets.socket) -> None:
    """Until Ctrl-C. Requests aren't logged, since their queries hold keys."""
    web.run_app(app, sock=socket, print=None, access_log=None, shutdown_timeout=2 * _CLOSE_SECONDS)


def make_app(
    lm: MoshiLm, mimi: Mimi, config: GenerateConfig, slots: int, key: str | None
) -> web.Application:
    """With no key, it answers only requests that are addressed to a loopback name."""
    engine = Engine(lm, mimi, slots)

    async def running(_app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(engine.run())
        yield
        task.cancel()

    async def say_goodbye(_app: web.Application) -> None:
        for conversation in engine.conversations:
            conversation.refuse("the server is stopping")

    async def describe(_request: web.Request) -> web.Response:
        facts = {"version": __version__, "model": lm.model_type, "sample_rate": mimi.sample_rate}
        return web.json_response(facts | {"needs_key": bool(key), "load": engine.load})

    app = web.Application()
    app.cleanup_ctx.append(running)
    app.on_shutdown.append(say_goodbye)
    app.router.add_get("/api/build_info", describe)
    for path, kind in ("/api/chat", Chat), ("/api/asr-streaming", Asr):
        app.router.add_get(path, functools.partial(_converse, engine, config, key, kind))
    for path, name in _PAGE.items():
        app.router.add_get(path, functools.partial(_file, name))
    return app


async def _file(name: str, _request: web.Request) -> web.Response:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    kind = "text/html" if name.endswith(".html") else "text/javascript"
    return web.Response(
        text=text, content_type=kind, headers={"Content-Security-Policy": _PAGE_POLICY}
    )


def _check_access(request: web.Request, key: str | None) -> None:
    """Browsers let any page open a WebSocket, and any site can point its own name at loopback."""
    host, origin = request.host.lower(), request.headers.get("Origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise web.HTTPForbidden(text="pages of other origins are refused")
    if key is None:
        with contextlib.suppress(ValueError):
            if is_loopback(urlsplit(f"//{host}").hostname):
                return
        raise web.HTTPForbidden(text="a server with no key answers only to localhost")
    given = request.headers.get("kyutai-api-key") or request.query.get("auth_id", "")
    if not hmac.compare_digest(*(text.encode(errors="replace") for text in (given, key))):
        raise web.HTTPUnauthorized(text="give the key in the header kyutai-api-key, or as auth_id")


async def _converse(
    engine: Engine, config: GenerateConfig, key: str | None, kind: Any, request: web.Request
) -> web.WebSocketResponse:
    _check_access(request, key)
    socket = web.WebSocketResponse(
        timeout=_CLOSE_SECONDS,
        heartbeat=_PING_SECONDS,
        compress=False,
        max_msg_size=MOST_MESSAGE_BYTES,
    )
    await socket.prepare(request)
    try:
        await _exchange(socket, engine, kind(engine, config, request.query))
    except (Refusal, TypeError, ValueError) as refusal:  # the latter two are a message's faults
        with contextlib.suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await socket.send_bytes(kind.error(printable(refusal) or "a message is malformed"))
                await socket.close(code=WSCloseCode.POLICY_VIOLATION)
    except (ConnectionError, TimeoutError):  # the client has gone, or reads nothing
        pass
    if request.transport and request.transport.get_write_buffer_size():
        request.transport.abort()
    return socket


async def _exchange(socket: web.WebSocketResponse, engine: Engine, protocol: Protocol) -> None:
    conversation = protocol.conversation
    engine.join(conversation)
    conversation.outbox.put_nowait(protocol.greeting)
    parts = _listen(socket, engine, protocol), _send(socket, engine, conversation)
    tasks = [*map(asyncio.create_task, parts)]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        engine.leave(conversation)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _listen(socket: web.WebSocketResponse, engine: Engine, protocol: Protocol) -> None:
    async for message in socket:
        if message.type is WSMsgType.TEXT:
            raise Refusal("messages must be binary")
        if message.type is WSMsgType.BINARY:
            protocol.receive(message.data)
            engine.has_news.set()
            await asyncio.sleep(0)  # or a flood would keep the others waiting


async def _send(socket: web.WebSocketResponse, engine: Engine, conversation: Conversation) -> None:
    while (patience := conversation.last_active + IDLE_SECONDS - time.monotonic()) > 0:
        try:
            async with asyncio.timeout(patience):  # `wait_for` can swallow a cancellation
                message = await conversation.outbox.get()
        except TimeoutError:
            continue
        if isinstance(message, Refusal):
            raise message
        async with asyncio.timeout(IDLE_SECONDS):
            await socket.send_bytes(message)
        engine.has_news.set()
    raise Refusal(f"no audio has come for {IDLE_SECONDS:g} s")
