"""The explorer in a browser: one page at one address, to which the page posts its requests. No file is served."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import json
import os
import secrets
import socket
from concurrent.futures import Future

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, QueryParams
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ddcompile.errors import Error
from ddcompile.explorer import front_end
from ddcompile.explorer.session import Reply, Session

HOST = "127.0.0.1"
MOST_BYTES = 4 * 2**20  # of a request; findings on every node of the largest drawing take a tenth of that
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ddcompile</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<body class="ddc-page">
<script type="module">{script}</script>
"""


class Server:
    """It takes its port at once, so that one in use is refused before any model is compiled. 0 means any port."""

    def __init__(self, port: int) -> None:
        try:
            self._socket = socket.create_server((HOST, port))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise Error(f"cannot listen on port {port}: {cause}; choose another with --port") from None
        # asyncio leaves Nagle's algorithm on for such a socket, which would hold each reply back by 40 ms.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = self._socket.getsockname()[1]
        self._token = secrets.token_urlsafe(32)
        self.address = f"http://{HOST}:{self._port}/?token={self._token}"

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *unused: object) -> None:
        self._socket.close()

    def run(self, session: Session) -> None:
        """Serve until the process is interrupted."""
        guard = Middleware(_Guard, port=self._port, token=self._token)
        config = uvicorn.Config(
            Starlette(routes=_routes(session), middleware=[guard]),
            log_level="critical",  # Ctrl-C drops the requests under way, which it would report as errors.
            access_log=False,  # It would hold the token.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=0,
        )
        uvicorn.Server(config).run([self._socket])


def _routes(session: Session) -> list[Route]:
    script, style = front_end()
    script += "\nopenPage();\n"
    page = PAGE.format(script=script, style=style)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-store",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }

    async def show(request: Request) -> Response:
        return HTMLResponse(page, headers=headers)

    async def answer(request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                return PlainTextResponse("The request is too long.", 413)
        try:
            question = json.loads(body)
        except (ValueError, RecursionError):
            return PlainTextResponse("The request is not JSON.", 400)
        reply: Future[Reply] = Future()
        reply.set_running_or_notify_cancel()  # Its thread cannot be stopped.
        session.submit(question, reply.set_result)
        text = json.dumps(await asyncio.wrap_future(reply), allow_nan=False, separators=(",", ":"))
        return Response(text, headers=headers, media_type="application/json")

    return [Route("/", show, methods=["GET"]), Route("/", answer, methods=["POST"])]


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class _Guard:
    """Checking the host stops DNS rebinding, the origin other sites' pages, and the token the machine's other users."""

    def __init__(self, app: ASGIApp, port: int, token: str) -> None:
        self._app = app
        names = (HOST, "localhost")
        self._hosts = {f"{name}:{port}" for name in names} | set(names if port == 80 else ())
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        await (PlainTextResponse(refusal, 403) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if host not in self._hosts:
            return "The explorer answers only at the address that it printed."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return "The explorer answers only its own page."
        token = QueryParams(scope["query_string"]).get("token", "")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token):
            return "Open the whole address that ddcompile explore printed, with its token."
        return None
