"""The table of routes, and the ASGI app that serves it from one `Service`."""

import asyncio
from functools import partial

from starlette.exceptions import HTTPException
from starlette.routing import Route, Router

from runtime.front.service import Service
from runtime.http import cache
from runtime.http.access import Access, Gate
from runtime.http.dashboard import Dashboard
from runtime.http.dialects import ANTHROPIC, OPENAI, Dialect
from runtime.http.endpoint import Endpoint
from runtime.http.metrics import Metrics
from runtime.http.tenants import Tenants
from runtime.protocols.anthropic import routes as anthropic
from runtime.protocols.call import Call, Handler
from runtime.protocols.openai.chat import chat_completions
from runtime.protocols.openai.completions import completions
from runtime.protocols.sglang import info
from runtime.protocols.sglang.generate import generate


def create_app(service: Service, tenants: Tenants) -> Router:
    gate = Gate(tenants, service.config.host)
    metrics = Metrics(service)
    dashboard = Dashboard(service)

    def route(
        methods: str, path: str, handler: Handler, access: Access = Access.TENANT, dialect: Dialect = OPENAI
    ) -> Route:
        return Route(path, Endpoint(service, gate, handler, methods.split(), access, dialect))

    routes = [
        route("POST", "/v1/messages", anthropic.messages, dialect=ANTHROPIC),
        route("POST", "/v1/messages/count_tokens", anthropic.count_tokens, dialect=ANTHROPIC),
        route("POST", "/v1/chat/completions", chat_completions),
        route("POST", "/v1/completions", completions),
        route("POST PUT", "/generate", generate),
        route("POST", "/abort_request", cache.abort),
        route("POST", "/cache/probe", anthropic.probe, dialect=ANTHROPIC),
        route("POST", "/cache/release", cache.release),
        route("GET", "/cache/tree", cache.tree),
        route("GET", "/cache/dashboard", dashboard.data),
        route("GET HEAD", "/", dashboard.page, Access.OPEN),
        route("GET", "/cache/stats", cache.stats, Access.ADMIN),
        route("GET", "/cache/check", cache.check, Access.ADMIN),
        route("GET POST", "/flush_cache", cache.flush, Access.ADMIN),
        route("GET", "/metrics", metrics.scrape, Access.ADMIN),
        route("GET", "/v1/loads", metrics.loads, Access.ADMIN),
        route("GET", "/v1/models", info.list_models, dialect=ANTHROPIC),
        route("GET", "/v1/models/{name:path}", info.get_model, dialect=ANTHROPIC),
        route("GET", "/model_info", info.model_info),
        route("GET", "/get_model_info", info.model_info),
        route("GET", "/server_info", info.server_info),
        route("GET", "/get_server_info", info.server_info),
        route("GET HEAD", "/health", info.health, Access.OPEN),
        route("GET", "/health_generate", partial(info.health_generate, asyncio.Lock()), Access.OPEN),
        route("", "/{path:path}", _not_found, Access.OPEN, ANTHROPIC),
    ]
    return Router(routes, redirect_slashes=False)


async def _not_found(call: Call) -> None:
    path = "/" + call.query["path"]
    hint = ""
    if path.startswith("/v1/v1/"):
        hint = "; this client adds /v1 itself, so take it off the base URL"
    elif path in ("/chat/completions", "/completions", "/models", "/messages"):
        hint = "; end this client's base URL with /v1"
    raise HTTPException(404, f"there is no route {path[:200]}{hint}")
