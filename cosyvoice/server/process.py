"""One server process: its socket, uvicorn, and a drain that lets speech finish."""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing
from types import FrameType
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from cosyvoice import CosyVoice2
from cosyvoice.errors import InputError
from cosyvoice.server import gate, request_log
from cosyvoice.server.app import create_app
from cosyvoice.server.service import Service
from cosyvoice.server.settings import API_KEY_VARIABLE, Settings

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual minute, and than the pauses of a conversation
_DRAIN_CHECK_SECONDS = 0.05
_READ_BYTES = 1 << 13  # all of one read is parsed at a stretch, and it may hold a frame or chunk every six bytes
_READ_BODY_BYTES = 1 << 16  # a body of a stated length needs no parsing
_LINGER_SECONDS = 10


def serve(load: Callable[[], CosyVoice2], settings: Settings, host: str, port: int, *, verbose: bool) -> None:
    """Return after a signal, once the work in progress has ended."""
    with bind(host, port, local_only=settings.is_local_only) as listener, load() as tts:
        service = Service(tts, settings)
        with closing(service.voices), request_log.to_standard_error():
            service.warm_up()
            Server(service, verbose=verbose).run([listener])


def bind(host: str, port: int, *, local_only: bool = True) -> socket.socket:
    """Bound, so that a port in use is reported before the model loads, but refusing connections until it has."""
    if not 0 <= port < 1 << 16:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if local_only and not gate.is_loopback(str(address[0])):
            raise InputError(
                f"On {host}, anyone who reaches the port could use the server, and add or delete its voices. "
                f"Set a key with ${API_KEY_VARIABLE} or --api-key, or ask for an open server with --allow-open."
            )
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if the protocol is named
        if sys.platform != "win32":  # there, this would take a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise InputError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None
    return listener


class _Http(H11Protocol):
    """On h11, which unlike httptools bounds the size of headers."""

    def connection_made(self, transport: Any) -> None:
        transport.max_size = _READ_BYTES
        self.app_state = {**self.app_state, gate.TRANSPORT: transport}  # a WebSocket inherits it
        super().connection_made(transport)
        self._watch(None, was_idle=False)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        is_in_body = self.conn.their_state is h11.SEND_BODY
        is_plain = is_in_body and all(name != b"transfer-encoding" for name, _ in self.headers)
        self.transport.max_size = _READ_BODY_BYTES if is_plain else _READ_BYTES  # type: ignore[attr-defined]

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: Any) -> None:
        self._watchdog.cancel()
        super().handle_websocket_upgrade(event)

    def _watch(self, last_request: object, was_idle: bool) -> None:
        """uvicorn's own limit starts only after a response, ends with any byte, and waits for a reader for ever."""
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and was_idle and self.cycle is last_request:
            gate.reset_on_close({"state": self.app_state}, bool(self.transport.get_write_buffer_size()))
            self.transport.abort()
        else:
            self._watchdog = self.loop.call_later(gate.STALLED_READER_SECONDS, self._watch, self.cycle, is_idle)


class _WebSocket(WebSocketsSansIOProtocol):
    _is_lingering = False

    def handle_parser_exception(self) -> None:
        """Closing while the client still sends would reset the connection, and lose the frame that says why."""
        transport, self._is_lingering = self.transport, True
        self.transport = _StayingOpen(transport)  # type: ignore[assignment]
        super().handle_parser_exception()
        transport.write_eof()
        transport.resume_reading()
        self.loop.call_later(_LINGER_SECONDS, transport.abort)

    def data_received(self, data: bytes) -> None:
        if not self._is_lingering:
            super().data_received(data)


class _StayingOpen:
    """A transport that only its peer, or `abort`, closes."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def close(self) -> None:
        self._transport.resume_reading()


def _without_queries(app: ASGIApp) -> ASGIApp:
    """No route reads a URL's query, but a client may put its text there, and uvicorn's access log would show it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        scope["query_string"] = b""
        await app(scope, receive, send)

    return call


class Server(uvicorn.Server):
    def __init__(self, service: Service, *, verbose: bool = False) -> None:
        config = uvicorn.Config(
            _without_queries(create_app(service)),
            loop="asyncio",
            http=_Http,
            ws=_WebSocket,
            ws_ping_timeout=None,  # a reader that pauses answers no ping; TCP notices one that is gone
            ws_max_size=service.settings.max_body_bytes,
            ws_per_message_deflate=False,  # audio hardly shrinks
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            log_level="info" if verbose else "warning",
        )
        super().__init__(config)
        self._service = service
        self._is_hurried = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (listener.getsockname() for listener in sockets or []):
            print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. Unlike uvicorn's, this lets a clean stop exit with status 0."""
        self._is_hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own drain closes the port and cuts WebSockets off, so it comes second."""
        self._service.clients.draining.set()
        deadline = time.monotonic() + self._service.settings.drain_seconds
        while self._service.clients.count and not self._is_hurried and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)
        if self._service.clients.count:
            logger.warning("warning: Cutting off %d unfinished requests.", self._service.clients.count)
            for connection in list(self.server_state.connections):
                connection.transport.abort()  # each request then ends as after any disconnect
        await super().shutdown(sockets)
