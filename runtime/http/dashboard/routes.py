"""The two routes of the dashboard."""

import time
from collections import defaultdict

import msgspec
from starlette.responses import HTMLResponse, Response

from runtime.errors import InvalidRequestError
from runtime.front.generation import Record
from runtime.front.service import Service
from runtime.http.dashboard import memory
from runtime.http.dashboard.engine_watch import Answer, EngineWatch
from runtime.http.dashboard.page import build_page
from runtime.http.dashboard.traffic import SPANS, Span, Traffic
from runtime.http.health import HEALTH_TENANT
from runtime.http.tenants import Tenants
from runtime.protocols.call import Call, Json

NUM_OWNERS = 12

_clock = time.monotonic


class Dashboard:
    def __init__(self, service: Service, tenants: Tenants) -> None:
        self._service = service
        self._tenants = tenants
        self._page = build_page()
        self._engine = EngineWatch(service)
        self._traffic: defaultdict[str | None, Traffic] = defaultdict(Traffic)  # None is everybody's
        service.observers.append(self._observe)

    async def page(self, call: Call) -> Response:
        headers = {"content-security-policy": self._page.policy, "x-content-type-options": "nosniff"}
        return HTMLResponse(self._page.html, headers=headers)

    async def data(self, call: Call) -> Response:
        span_name = call.query.get("span")
        if span_name is not None and span_name not in SPANS:
            raise InvalidRequestError(f"span: expected one of {', '.join(SPANS)}")
        tenant = call.caller.visible_tenant
        answer, silent_s = await self._engine.look(tenant)
        now = _clock()
        traffic = self._traffic[tenant]
        span_name = span_name or traffic.fitting_span(now)
        report = traffic.report(SPANS[span_name], now) | self._settings()
        report |= {"tenant": tenant, "span": span_name, "silent_s": silent_s}
        if answer:
            report |= self._memory(answer, tenant, SPANS[span_name], now)
        headers = {"cache-control": "no-store"}
        return Response(msgspec.json.encode(report), headers=headers, media_type="application/json")

    def _settings(self) -> Json:
        config = self._service.config
        return {
            "model": self._service.model_name,
            "takes_chats": self._engine.reply_opener is not None,
            "has_cache": not config.disable_radix_cache,
            "has_drafts": config.max_draft_tokens > 0,
            "needs_key": not self._tenants.keyless,
            "has_admin_key": config.admin_api_key is not None,
            "watchdog_s": config.watchdog_timeout,
            "slot_bytes": self._service.info.kv_bytes_per_token,
        }

    def _memory(self, answer: Answer, tenant: str | None, span: Span, now: float) -> Json:
        view = answer.memory.view
        quotas = {name: quota for name, quota in self._tenants.quotas.items() if tenant in (name, None)}
        owners = memory.owners(answer.memory, quotas, view.num_replicas)
        for owner in owners[:NUM_OWNERS]:
            if owner["name"] is not None and owner["name"] in self._traffic:
                owner["recent"] = self._traffic[owner["name"]].counts(span, now)
        return {
            "pool": answer.stats or memory.own_pool(answer.memory),
            "charged": answer.memory.leased,
            "owners": owners[:NUM_OWNERS],
            "num_owners": len(owners),
            "prefixes": memory.prefixes(view.prefixes, self._service.codec.tokenizer.decode),
            "complete": view.complete,
            "replicas_down": max(self._service.config.dp_size - view.num_replicas, 0),
        }

    def _observe(self, record: Record) -> None:
        if record.job.tenant != HEALTH_TENANT:  # probes would hide an empty page, and skew the times of a busy one
            for tenant in record.job.tenant, None:
                self._traffic[tenant].add(record, _clock())
