"""Who may use the server, and for how long: checks before any route sees a request, and limits on waiting."""

import asyncio
import hmac
import ipaddress
import re
import socket
import struct
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosyvoice.server.protocol import REQUEST_ID_HEADER, Problem, shutting_down
from cosyvoice.server.request_log import Record, current_record
from cosyvoice.server.settings import ANY_ORIGIN, Settings

STALLED_READER_SECONDS = 300  # long, since a player that reads at its own pace empties a socket's buffer slowly
CROWDED_SECONDS = 30  # the limit on any wait, once someone else needs what that client holds
TRANSPORT = "cosyvoice.transport"  # in a scope's state, where the ASGI server is our own
_HEALTH = ("/health", "/ready")
_METRICS = "/metrics"
_MONITORING = (*_HEALTH, _METRICS)  # wanted most when the server is full or draining
_LISTINGS = ("/v1/audio/models", "/v1/audio/voices")
_PLAIN_FORM = "application/x-www-form-urlencoded"
_REPLY_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_UPGRADED = 101
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_STALLED_BODY_SECONDS = 30
_WHOLE_BODY_SECONDS = 300
# Reading bodies at full speed would keep the GIL from the engine, so all but small ones share one rate.
_FREE_BODY_BYTES = 1 << 18
_BODY_BYTES_PER_SECOND = 32 << 20


@dataclass(eq=False)
class _Wait:
    timeout: asyncio.Timeout
    since: Callable[[], float]
    is_speaking: bool


class Clients:
    """The requests and WebSockets in progress. A wait for one that is given up on raises TimeoutError."""

    def __init__(self, most: int) -> None:
        self.count, self.most = 0, most
        self.draining = asyncio.Event()
        self._waits: set[_Wait] = set()

    def for_reader(self, *, is_speaking: bool) -> AbstractAsyncContextManager[None]:
        began = time.monotonic()
        return self._waiting(STALLED_READER_SECONDS, lambda: began, is_speaking)

    def for_sender(self, since: Callable[[], float], seconds: float | None = None) -> AbstractAsyncContextManager[None]:
        """`since` tells when the client last had work for the server."""
        return self._waiting(seconds, since, is_speaking=False)

    def drop_longest_stalled(self, *, in_engine: bool) -> None:
        """Give up on the client that has been waited for longest, of those that hold what is lacking."""
        holders = [wait for wait in self._waits if wait.is_speaking or not in_engine]
        longest = min(holders, key=lambda wait: wait.since(), default=None)
        if longest and time.monotonic() - longest.since() > CROWDED_SECONDS and not longest.timeout.expired():
            self._waits.remove(longest)
            longest.timeout.reschedule(0)

    @asynccontextmanager
    async def _waiting(
        self, seconds: float | None, since: Callable[[], float], is_speaking: bool
    ) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds) as timeout:
            self._waits.add(wait := _Wait(timeout, since, is_speaking))
            try:
                yield
            finally:
                self._waits.discard(wait)


def can_reset(scope: Scope) -> bool:
    return TRANSPORT in scope.get("state", {})


def reset_on_close(scope: Scope, wanted: bool) -> None:
    """Have the connection end in a reset, however it ends, even if this process is killed."""
    if can_reset(scope):
        linger = struct.pack("HH" if sys.platform == "win32" else "ii", wanted, 0)
        with suppress(OSError):  # it has ended already
            scope["state"][TRANSPORT].get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def cut_off(scope: Scope) -> None:
    """A plain close would keep the socket until its client had read all that was sent."""
    reset_on_close(scope, True)
    if can_reset(scope):
        scope["state"][TRANSPORT].abort()


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        clients: Clients,
        explain: Callable[[Exception], Problem],
        report: Callable[[Record], None],
        routes: Collection[str],
    ) -> None:
        self._report, self._routes = report, routes
        self._app, self._settings, self._clients, self._explain = app, settings, clients, explain
        self._next_read_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        given_id = headers.get(REQUEST_ID_HEADER, "")  # kept, to join logs by
        current_record.set(record := Record(given_id if _USABLE_ID.fullmatch(given_id) else uuid.uuid4().hex))
        try:
            await self._serve(scope, headers, path, receive, _Reply(send, record))
        finally:
            # A WebSocket's utterances are reported in its place.
            if record.status != _UPGRADED and path not in _MONITORING and not _is_page(path):
                record.route = path if path in self._routes else getattr(scope.get("route"), "path", record.route)
                self._report(record)

    async def _serve(self, scope: Scope, headers: Headers, path: str, receive: Receive, send: "_Reply") -> None:
        is_counted = path not in _MONITORING
        try:
            self._check_origin(scope, headers)
            if not self._is_open(scope.get("method"), path):
                self._check_key(scope, headers, path)
            if is_counted:
                self._check_load()
            if (length := headers.get("content-length", "")).isdecimal():
                self._check_size(int(length), headers)
        except Problem as problem:
            return await _refuse(problem, scope, receive, send)
        self._clients.count += is_counted
        try:
            await self._app(scope, self._bounded(receive, headers) if scope["type"] == "http" else receive, send)
        except Exception as error:  # the ASGI server would log its message, which may quote the request
            failure = self._explain(error)
            if not send.has_begun:  # otherwise the connection is broken off
                await _refuse(failure, scope, receive, send)
            current_record.get().status = failure.status_code
        finally:
            self._clients.count -= is_counted

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        """CORS alone would not do: it stops neither a WebSocket nor a form from being sent."""
        origin, allowed = headers.get("origin"), self._settings.allow_origins
        if origin in allowed or ANY_ORIGIN in allowed or (origin is None and not _is_browser(headers)):
            return
        host = headers.get("host", "")
        with suppress(ValueError):
            # A page's GET of its own origin names none.
            page = urlsplit(f"//{host}" if origin is None else origin)
            # Any site can point a name of its own at 127.0.0.1, and so pass for this server's page.
            is_rebound = (
                _came_by_loopback(scope) and not self._settings.api_key and not is_loopback(page.hostname or "")
            )
            if page.netloc == host and not is_rebound:
                return
            if origin is None and any(host == one.partition("://")[2] for one in allowed):
                return
        raise Problem(403, "Pages of this origin may not use the server. See --allow-origin.", code="origin_refused")

    def _is_open(self, method: str | None, path: str) -> bool:
        if method not in ("GET", "HEAD"):
            return False
        if path == _METRICS:
            return self._settings.open_metrics
        return _is_page(path) or path in _HEALTH or (self._settings.open_listings and path in _LISTINGS)

    def _check_key(self, scope: Scope, headers: Headers, path: str) -> None:
        own = self._settings.metrics_key if path == _METRICS else None
        keys = [key for key in (self._settings.api_key, own) if key]
        # `serve` never listens there, but Ray's proxy does as it is told, and a config file's default is all addresses.
        if self._settings.is_local_only and not keys and not _came_by_loopback(scope):
            message = "This server has no API key, so it serves only its own machine. Start it with one, or allow_open."
            raise Problem(403, message, code="local_only")
        if not keys:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not any(hmac.compare_digest(given.strip().encode(), k.encode()) for k in keys):
            message = f"Send the server's {'metrics' if own else 'API'} key as `Authorization: Bearer KEY`."
            raise Problem(401, message, code="invalid_api_key")

    def _check_load(self) -> None:
        if self._clients.draining.is_set():
            raise shutting_down()
        if self._clients.count >= self._clients.most:
            self._clients.drop_longest_stalled(in_engine=False)  # for the retry
            raise Problem(429, "The server has too many connections. Try again shortly.", code="too_many_connections")

    def _check_size(self, size: int, headers: Headers) -> None:
        # Such a form can hold no recording, and is slow to decode.
        if size > self._settings.max_form_bytes and _PLAIN_FORM in headers.get("content-type", "").lower():
            message = f"The form is too large. A text may have {self._settings.max_text_chars} characters."
            raise Problem(413, message, code="request_too_large")
        if size > self._settings.max_body_bytes:
            message = f"The request is too large. A recording may have {self._settings.max_upload_mb:g} MiB."
            raise Problem(413, message, code="request_too_large")

    def _bounded(self, receive: Receive, headers: Headers) -> Receive:
        size, is_complete, began = 0, False, time.monotonic()
        is_large = (length := headers.get("content-length", "")).isdecimal() and int(length) > _FREE_BODY_BYTES

        async def receive_within_limits() -> Message:
            nonlocal size, is_complete
            if is_complete:
                return await receive()
            seconds = min(_STALLED_BODY_SECONDS, began + _WHOLE_BODY_SECONDS - time.monotonic())
            try:
                async with self._clients.for_sender(lambda: began, seconds):
                    message = await receive()
            except TimeoutError:
                raise Problem(408, "The rest of the request did not arrive.", code="request_timeout") from None
            piece = len(message.get("body", b""))
            size, is_complete = size + piece, not message.get("more_body")
            self._check_size(size, headers)
            if (is_large or size > _FREE_BODY_BYTES) and self._clients.count > 1:
                now = time.monotonic()
                self._next_read_at = max(self._next_read_at, now) + piece / _BODY_BYTES_PER_SECOND
                await asyncio.sleep(self._next_read_at - now)
            return message

        return receive_within_limits


class _Reply:
    """A `send` that names the request in its reply, and records the reply's status."""

    def __init__(self, send: Send, record: Record) -> None:
        self._send, self._record = send, record
        self.has_begun = False

    async def __call__(self, message: Message) -> None:
        if message["type"] in _REPLY_STARTS:
            self.has_begun, self._record.status = True, message.get("status", _UPGRADED)
            headers = [*(message.get("headers") or ()), (REQUEST_ID_HEADER.encode(), self._record.id.encode())]
            message = {**message, "headers": headers}
        await self._send(message)


def _is_page(path: str) -> bool:
    return path in ("", "/") or path.startswith("/static/")


def _is_browser(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only over HTTPS and to localhost, so it is not enough."""
    agent = headers.get("user-agent", "")
    is_like_one = agent.startswith("Mozilla/") and "PowerShell" not in agent
    return is_like_one or "sec-fetch-site" in headers or "referer" in headers


def _came_by_loopback(scope: Scope) -> bool:
    return is_loopback((scope.get("server") or ["localhost"])[0])  # a Unix socket has no address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


async def _refuse(problem: Problem, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
        current_record.get().status = problem.status_code
        await send({"type": "websocket.close"})  # the handshake gets a bare 403
    else:
        await problem.response()(scope, receive, send)
