"""This package's entry point: it turns prompts into tokens, constraints into grammars, tokens into replies.

A prompt's tokens depend only on the model's files, the request and, if the template prints it, the date.
"""

import json
import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from radix.tokens import WIDTH, pack, unpack
from runtime.checkpoint.chat_templates import find_templates
from runtime.checkpoint.files import missing_weight_files
from runtime.checkpoint.hub import find_tokenizer
from runtime.checkpoint.tokenizer_files import read_tokenizer
from runtime.errors import ConfigError, InvalidRequestError
from runtime.images.sight import Blindness, Sight
from runtime.prompt.budget import Budget
from runtime.prompt.calls.format import CallFormat
from runtime.prompt.calls.parser import CallParser
from runtime.prompt.calls.spelling import spellings
from runtime.prompt.checkpoints import find_checkpoints, image_ends
from runtime.prompt.conversation import Constraint, Conversation, Image, Prompt
from runtime.prompt.grammars.constraints import constraint_grammar
from runtime.prompt.grammars.reply import ReplyGrammar, binds_calls, callable_tools
from runtime.prompt.habits import HabitFinder, TokenizedChat, is_question
from runtime.prompt.images import ImageExpander
from runtime.prompt.marks import BREAK, END, unmarked, well_formed
from runtime.prompt.next_turn import NextTurnFinder
from runtime.prompt.outline import Outline
from runtime.prompt.replies.reader import Detokenizer, ReplyReader
from runtime.prompt.replies.reasoning import ReplyStart, ThinkingSplitter
from runtime.prompt.runs import RunCache
from runtime.prompt.templates.render import Parsers, Renderer
from runtime.prompt.templates.template import CHATML
from runtime.prompt.tokenizer import Tokenizer

log = logging.getLogger("radixserve")


class Codec:
    """Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: dict[str, str],
        lookback_blocks: int | None = None,
        date: datetime | None = None,
        parsers: Parsers = Parsers(),  # noqa: B008 (it is a tuple)
        sight: Sight | Blindness | None = None,
    ) -> None:
        if lookback_blocks is not None and lookback_blocks < 1:
            raise ConfigError(f"--lookback-blocks must be at least 1, not {lookback_blocks}")
        self.tokenizer = tokenizer
        self._lookback_blocks = lookback_blocks
        self._runs = RunCache(tokenizer)
        self._habits = HabitFinder(self._tokenize, tokenizer)
        self.next_turns = NextTurnFinder(self._tokenize, tokenizer, self._habits)
        self._has_checkpoints = False
        self._expander = None
        placeholder = ""
        if sight is not None and not isinstance(sight, Blindness):
            self._expander = ImageExpander(sight, tokenizer)
            placeholder = sight.placeholder
        self._renderers = {
            name: Renderer(templates[name], tokenizer, date, parsers, placeholder)
            for name in ("default", "tool_use")
            if name in templates
        }

    @classmethod
    def load(
        cls,
        folder: Path,
        chat_template: str | None,
        lookback_blocks: int | None,
        template_date: str | None = None,
        *,
        random_weights: bool = False,
        tokenizer_path: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        sight: Sight | Blindness | None = None,
    ) -> "Codec":
        """With no tokenizer, random weights get one of bytes and the ChatML template, and trained ones take only ids.

        A folder with neither weights nor a tokenizer's config can only be meant for random weights.
        """
        try:
            date = None if template_date is None else datetime.fromisoformat(template_date)
        except ValueError:
            raise ConfigError(f"--template-date must be a date like 2026-01-31, not {template_date!r}") from None
        parsers = Parsers(tool_call_parser, reasoning_parser)
        tokenizer_folder = folder if tokenizer_path is None else find_tokenizer(tokenizer_path)
        templates = find_templates(tokenizer_folder, chat_template) or find_templates(folder, None)
        if stored := read_tokenizer(tokenizer_folder):
            tokenizer = Tokenizer(stored.backend, stored.named_tokens)
            return cls(tokenizer, templates, lookback_blocks, date, parsers, sight)
        is_bare_config = missing_weight_files(folder) and not (folder / "tokenizer_config.json").exists()
        if random_weights or is_bare_config:
            log.info("%s has no tokenizer.json, so each byte is one token, which suits only random weights", folder)
            return cls(Tokenizer.of_bytes(), templates or {"default": CHATML}, lookback_blocks, date, parsers)
        log.warning("%s has no tokenizer.json, so prompts must be token ids, and replies have no text", folder)
        return cls(Tokenizer.empty(), {}, lookback_blocks, date, parsers)

    def enable_checkpoints(self) -> None:
        """Call this for a model that resumes only from checkpoints. Each prompt then says where it wants them."""
        self._has_checkpoints = True

    def measured(self, images: Sequence[Image], max_tokens: int | None = None) -> tuple[Image, ...]:
        """The images with their tokens in place of their files. Encoding does this too, for any that needs it."""
        return tuple(self._expander_for(images[0]).measured(images, max_tokens)) if images else ()

    def measured_chat(self, conversation: Conversation, max_tokens: int | None = None) -> Conversation:
        """With its images as `measured` gives them."""
        return self._expander.measured_chat(conversation, max_tokens) if self._expander else conversation

    def raw_prompt(self, tokens: bytes, images: Sequence[Image] = (), max_tokens: int | None = None) -> Prompt:
        """Ids that come with no conversation, so that nothing is known of their parts. Each image has a placeholder."""
        if images:
            tokens = self._expander_for(images[0]).with_margin_ids(tokens)
        return self._raw_prompt(tokens, images, max_tokens)

    def encode_raw(self, text: str, images: Sequence[Image], tenant: str, max_tokens: int | None = None) -> Prompt:
        """As `encode`, for a raw string with a placeholder for each image."""
        self._require_tokenizer("a prompt of text")
        budget = Budget(max_tokens)
        budget.spend(len(text))
        if images:
            text = self._expander_for(images[0]).with_margins(text)
        tokens, _ = self._runs.encode(well_formed(text), tenant, budget)
        tokens = pack(self.tokenizer.opening) + tokens + pack(self.tokenizer.closing)
        return _not_empty(self._raw_prompt(tokens, images, max_tokens))

    def encode(self, prompt: Conversation | str, tenant: str, max_tokens: int | None = None) -> Prompt:
        """Control strings become control tokens in a raw string, but stay text in a conversation.

        `max_tokens` only refuses text that is far too long, before it costs much. The caller makes the exact check.
        """
        if isinstance(prompt, str):
            return self.encode_raw(prompt, (), tenant, max_tokens)
        self._require_tokenizer("a prompt of text")
        conversation = self.measured_chat(prompt, max_tokens)
        return _not_empty(self._encode_chat(conversation, tenant, Budget(max_tokens)))

    def text(self, conversation: Conversation) -> str:
        """What the chat template writes, with a placeholder for each image. A caller's control strings are text."""
        return unmarked(self._render(conversation, Outline(conversation), Budget())).replace(BREAK, "")

    def first_shown_thinking(self, conversation: Conversation, tenant: str) -> int:
        """The index of the message from which on the template would show the reasoning."""
        habits = self._habits.find(conversation, tenant)
        messages = conversation.messages
        if not habits.drops_earlier_thinking:
            return 0
        if habits.drops_thinking:
            return len(messages)
        return max((index for index, message in enumerate(messages) if is_question(message)), default=0)

    def grammar(self, conversation: Conversation | None, constraint: Constraint | None) -> str | None:
        """The llguidance grammar that the reply must follow, if any. A forced tool overrides the constraint."""
        if conversation is None:
            return json.dumps({"grammars": [constraint_grammar(constraint)]}) if constraint else None
        try:
            return ReplyGrammar(self._renderer(conversation), self.tokenizer, conversation).build(constraint)
        except RecursionError:
            raise InvalidRequestError("a tool's schema is nested too deeply") from None

    def ending_ids(self, conversation: Conversation | None) -> set[int]:
        """The tokens that end a reply in the template's format, whether or not the model's config lists them as EOS."""
        reasoning = self._renderer(conversation).reasoning if conversation else None
        return self._ids(*reasoning.endings) if reasoning else set()

    def reader(
        self,
        conversation: Conversation | None,
        prompt: Prompt,
        *,
        constrained: bool,
        stop: tuple[str, ...],
        skip_special_tokens: bool,
        keep_stop: bool,
        stop_regex: tuple[str, ...] = (),
    ) -> ReplyReader:
        """`constrained` says that the request has a `Constraint`. A tag inside such an answer is part of its text."""
        if stop or stop_regex:
            self._require_tokenizer("a stop string")
        skipped = self.tokenizer.special_ids if skip_special_tokens else frozenset()
        thinking = None
        calls = None
        signs = {}
        if conversation is not None:
            renderer = self._renderer(conversation)
            tools = callable_tools(conversation)
            if format := renderer.reasoning:
                start = _reply_start(renderer, conversation, prompt, constrained=constrained)
                thinking = ThinkingSplitter(format, renderer.signs, start, {tool.name for tool in tools})
                signs = {self.tokenizer.control_ids[marker]: sign for marker, sign in renderer.signs.items()}
                if start != "answer":
                    skipped -= self._ids(format.opening, format.closing)
            if tools:
                calls = CallParser(
                    renderer.dialect.calls,
                    {tool.name: tool.parameters for tool in tools},
                    vouched=constrained or binds_calls(conversation, tools),
                    after_text=not constrained,
                    after_empty_thought=bool(format and self._ends_with(prompt, format.closing)),
                )
                skipped -= self._framing_ids(renderer.dialect.calls)
        tail = unpack(prompt.tokens[-3 * WIDTH :]).tolist()  # an unfinished character has at most 3 bytes
        starts_text = conversation is not None and not conversation.prefill
        detokenizer = Detokenizer(self.tokenizer, tail, skipped, signs, starts_text=starts_text)
        return ReplyReader(detokenizer, thinking, calls, stop, keep_stop, stop_regex)

    def _raw_prompt(self, tokens: bytes, images: Sequence[Image], max_tokens: int | None) -> Prompt:
        if not images:
            return Prompt(tokens, checkpoints=() if self._has_checkpoints else None)
        tokens, placed, _ = self._expander_for(images[0]).expand(tokens, self.measured(images, max_tokens), {})
        deepest = len(tokens) // WIDTH - 1
        checkpoints = *(end for end in image_ends(placed) if end < deepest), deepest
        return Prompt(tokens, checkpoints=checkpoints if self._has_checkpoints else None, images=placed)

    def _encode_chat(self, conversation: Conversation, tenant: str, budget: Budget) -> Prompt:
        renderer = self._renderer(conversation)
        chat = self._tokenize(conversation, tenant, budget)
        num_tokens = len(chat.tokens) // WIDTH
        spans, breakpoints = chat.outline.locate(chat.positions, num_tokens, self._lookback_blocks)
        prompt = Prompt(
            chat.tokens,
            spans,
            breakpoints,
            renderer.opens_thinking(conversation),
            day=renderer.printed_day(),
            images=chat.images,
            image_paths=chat.image_paths,
        )
        if not self._has_checkpoints:
            return prompt
        habits = self._habits.find(conversation, tenant)
        checkpoints = find_checkpoints(conversation, chat, habits)
        # The reasoning starts in the prompt's end or in the reply. If the next prompt drops it, no output can be hit.
        drops_end = bool(checkpoints) and checkpoints[-1] < num_tokens - 1
        has_reasoning = drops_end or renderer.expects_thinking(conversation)
        output_recurs = not (has_reasoning and habits.drops_thinking)
        return replace(prompt, checkpoints=checkpoints, output_recurs=output_recurs)

    def _tokenize(self, conversation: Conversation, tenant: str, budget: Budget) -> TokenizedChat:
        outline = Outline(conversation)
        text = self._render(conversation, outline, budget)
        if not outline.images:
            return TokenizedChat(outline, *self._runs.encode(text, tenant, budget))
        assert self._expander
        tokens, positions = self._runs.encode(self._expander.with_margins(text), tenant, budget)
        # Tool results, and so their images, are rendered in the order of their calls.
        in_order = sorted(outline.images, key=lambda each: positions.get(END + each.label, 0))
        tokens, images, positions = self._expander.expand(tokens, [each.image for each in in_order], positions)
        return TokenizedChat(outline, tokens, positions, images, tuple(each.path for each in in_order))

    def _expander_for(self, image: Image) -> ImageExpander:
        if not self._expander:
            raise InvalidRequestError(f"{image.name}: this model sees no images; leave it out, or serve one that does")
        return self._expander

    def _render(self, conversation: Conversation, outline: Outline, budget: Budget) -> str:
        if outline.images:
            self._expander_for(outline.images[0].image)  # only for its refusal
        try:
            return self._renderer(conversation).render(conversation, outline, budget)
        except RecursionError:
            raise InvalidRequestError("a tool's schema or a call's arguments are nested too deeply") from None

    def _require_tokenizer(self, what: str) -> None:
        if self.tokenizer.is_empty:
            raise InvalidRequestError(f"{what} needs a tokenizer.json in the model's folder; add one, or use token ids")

    def _ends_with(self, prompt: Prompt, tag: str) -> bool:
        """White space may follow it."""
        tail = unpack(prompt.tokens[-2 * len(tag) * WIDTH :]).tolist()
        return b"".join(map(self.tokenizer.piece, tail)).rstrip().endswith(tag.encode())

    def _ids(self, *tags: str) -> set[int]:
        return {self.tokenizer.control_ids[tag] for tag in tags if tag in self.tokenizer.control_ids}

    def _framing_ids(self, own: CallFormat) -> set[int]:
        """The control tokens of every format in which a call is understood. The parser must get to see them."""
        _, ids = self.tokenizer.split(" ".join(format.framing for format in spellings(own)))
        return set(ids)

    def _renderer(self, conversation: Conversation) -> Renderer:
        name = "tool_use" if conversation.tools and "tool_use" in self._renderers else "default"
        if name not in self._renderers:
            raise InvalidRequestError(
                "this model has no chat template: send a raw prompt, or start the server with --chat-template FILE"
            )
        return self._renderers[name]


def _reply_start(renderer: Renderer, conversation: Conversation, prompt: Prompt, *, constrained: bool) -> ReplyStart:
    """Whether the reply starts as reasoning or as the answer, or may still open its reasoning."""
    assert renderer.reasoning
    if prompt.opens_thinking:
        return "thinking"
    # The text of a constrained answer may spell a tag, but it cannot have a marker or lack its header.
    may_open = not constrained or renderer.signs or renderer.reasoning.answer_channel
    return "undecided" if may_open and not conversation.prefill else "answer"


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequestError("the prompt is empty: it needs at least one token")
    return prompt
