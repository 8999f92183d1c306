"""The table of routes, and the ASGI app that serves it from one `Service`."""

import asyncio
from functools import partial

from starlette.exceptions import HTTPException
from starlette.routing import Route, Router

from runtime.front.service import Service
from runtime.http import cache, health
from runtime.http.access import Access, Gate
from runtime.http.body_budget import BodyBudget
from runtime.http.dashboard import Dashboard
from runtime.http.endpoint import Endpoint
from runtime.http.metrics import Metrics
from runtime.http.origins import cors_middleware, parse_origins
from runtime.http.tenants import Tenants
from runtime.protocols import models, tokenizing
from runtime.protocols.anthropic import routes as anthropic
from runtime.protocols.anthropic.conventions import ANTHROPIC
from runtime.protocols.call import Call, Handler
from runtime.protocols.conventions import Conventions
from runtime.protocols.openai.chat import chat_completions
from runtime.protocols.openai.completions import completions
from runtime.protocols.openai.conventions import OPENAI
from runtime.protocols.probe import probe
from runtime.protocols.responses import routes as responses
from runtime.protocols.responses import stored
from runtime.protocols.responses.conventions import RESPONSES
from runtime.protocols.responses.store import ResponseStore
from runtime.protocols.sglang import info
from runtime.protocols.sglang.generate import generate


def create_app(service: Service, tenants: Tenants, store: ResponseStore | None = None) -> Router:
    store = store or ResponseStore(service.config, tenants.count)
    origins = parse_origins(service.config.allowed_origins)
    gate = Gate(tenants, service.config.host, origins)
    budget = BodyBudget(service.config.dp_size)
    metrics = Metrics(service)
    dashboard = Dashboard(service, tenants)

    def route(
        methods: str, path: str, handler: Handler, access: Access = Access.TENANT, conventions: Conventions = OPENAI
    ) -> Route:
        return Route(path, Endpoint(service, gate, budget, handler, methods.split(), access, conventions))

    routes = [
        route("POST", "/v1/messages", anthropic.messages, conventions=ANTHROPIC),
        route("POST", "/v1/messages/count_tokens", anthropic.count_tokens, conventions=ANTHROPIC),
        route("POST", "/v1/chat/completions", chat_completions),
        route("POST", "/v1/completions", completions),
        route("POST", "/v1/responses", partial(responses.create, store), conventions=RESPONSES),
        route("POST", "/v1/responses/input_tokens", partial(responses.count_tokens, store), conventions=RESPONSES),
        route("POST", "/v1/responses/compact", responses.compact),
        route("GET DELETE", "/v1/responses/{id}", partial(stored.get_or_delete, store)),
        route("GET", "/v1/responses/{id}/input_items", partial(stored.input_items, store)),
        route("POST", "/v1/responses/{id}/cancel", stored.cancel),
        route("POST PUT", "/generate", generate),
        route("POST", "/tokenize", tokenizing.tokenize),
        route("POST", "/v1/tokenize", tokenizing.tokenize),
        route("POST", "/detokenize", tokenizing.detokenize),
        route("POST", "/v1/detokenize", tokenizing.detokenize),
        route("POST", "/apply-template", tokenizing.apply_template),
        route("POST", "/abort_request", cache.abort),
        route("POST", "/cache/probe", partial(probe, store), conventions=ANTHROPIC),
        route("POST", "/cache/release", cache.release),
        route("GET", "/cache/tree", cache.tree),
        route("GET", "/cache/dashboard", dashboard.data),
        route("GET HEAD", "/", dashboard.page, Access.OPEN),
        route("GET", "/cache/stats", cache.stats, Access.ADMIN),
        route("GET", "/cache/check", cache.check, Access.ADMIN),
        route("GET POST", "/flush_cache", cache.flush, Access.ADMIN),
        route("GET", "/metrics", metrics.scrape, Access.ADMIN),
        route("GET", "/v1/loads", metrics.loads, Access.ADMIN),
        route("GET", "/v1/models", models.list_models, conventions=ANTHROPIC),
        route("GET", "/v1/models/{name:path}", models.get_model, conventions=ANTHROPIC),
        route("GET", "/model_info", info.model_info),
        route("GET", "/get_model_info", info.model_info),
        route("GET", "/server_info", info.server_info),
        route("GET", "/get_server_info", info.server_info),
        route("GET HEAD", "/health", health.health, Access.OPEN),
        route("GET", "/health_generate", partial(health.health_generate, asyncio.Lock()), Access.OPEN),
        route("", "/{path:path}", _not_found, Access.OPEN, conventions=ANTHROPIC),
    ]
    return Router(routes, redirect_slashes=False, middleware=cors_middleware(origins))


async def _not_found(call: Call) -> None:
    path = "/" + call.query["path"]
    hint = ""
    if path.startswith("/v1/v1/"):
        hint = "; this client adds /v1 itself, so take it off the base URL"
    elif path in ("/chat/completions", "/completions", "/models", "/messages", "/responses"):
        hint = "; end this client's base URL with /v1"
    raise HTTPException(404, f"there is no route {path[:200]}{hint}")
