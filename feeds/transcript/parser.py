"""Parses transcript rows into a ParsedSession, following parent links through rewinds and compactions."""

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.transcript import commands, context_table, launches, schema, shapes
from ctxlens_tui.feeds.transcript.attribution import Removal
from ctxlens_tui.feeds.transcript.items import (
    build_attachment_items,
    build_document_item,
    build_response_items,
    build_result_items,
    build_skill_item,
    build_user_item,
)
from ctxlens_tui.feeds.transcript.labels import MAX_LABEL_LENGTH, TYPED_PROMPT_LABEL
from ctxlens_tui.feeds.transcript.parser_state import ConversationPoint, ItemRange, ParserState, SentRequest
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    EVENT,
    NO_INDEX,
    PROMPT,
    SKILLS,
    ClientTotal,
    Compaction,
    Item,
    ParsedSession,
    Relocation,
    WindowNotice,
)
from ctxlens_tui.feeds.transcript.requests import RequestCollector, parse_request

MAX_SENT_REQUESTS = 16

PLAN_PROMPT_PREFIX = "Implement the following plan"


class TranscriptParser:
    """Incrementally appends the requests and items of one transcript to `parsed`."""

    def __init__(self, parsed: ParsedSession, state: ParserState, *, is_subagent: bool = False) -> None:
        self.parsed, self.state = parsed, state
        self.collector = RequestCollector(parsed, state)
        self._is_subagent = is_subagent

    def parse_lines(self, lines: list[bytes], offset: int) -> None:
        """Parse complete `lines`, the first of which starts at byte `offset` of the transcript."""
        chunk, points = schema.decode_lines(lines, offset), self.state.points
        self.parsed.corrupt_lines += chunk.corrupt_lines
        for index, offset_row in enumerate(chunk.rows):
            if offset_row.row.parent_uuid and offset_row.row.parent_uuid not in points:
                schema.move_ancestor_forward(chunk.rows, index, points)
                offset_row = chunk.rows[index]
            row = offset_row.row
            if row.data and row.uuid not in points:
                launches.record_progress_row(self.parsed, self.state, row, row.data)
            if row.is_sidechain and not self._is_subagent:
                launches.record_sidechain_row(self.parsed, self.state, row)
            elif not (row.uuid or row.message):
                _parse_metadata_row(self.parsed, self.state, row, offset_row.offset)
            elif row.uuid not in points:  # a resumed session can repeat earlier rows
                self._parse_conversation_row(row, offset_row.offset)

    def _parse_conversation_row(self, row: schema.Row, offset: int) -> None:
        parsed, state = self.parsed, self.state
        point = self._find_parent_point(row)
        parsed.session_id = row.session_id or parsed.session_id
        parsed.version = row.version or parsed.version
        parsed.project = parsed.project or row.cwd
        if row.type == "assistant" and row.message:
            point = state.point = self._parse_response(row, point, offset)
        else:
            point = self._parse_input_row(row, point, offset)
        if row.uuid:
            # The children of an attachment written long before its parent continue from the current point.
            is_orphan = row.attachment and row.parent_uuid and row.parent_uuid not in state.points
            state.points[row.uuid] = None if is_orphan else point

    def _parse_input_row(self, row: schema.Row, point: ConversationPoint, offset: int) -> ConversationPoint:
        """Parse a user, attachment or system row, and return the point after it."""
        state, parent = self.state, point
        state.last_timestamp = row.timestamp
        if row.message:
            point = state.point = self._parse_user_row(row, point, offset)
            return point
        if row.attachment:
            point = self._parse_attachment(row, row.attachment, point, offset)
        else:
            point = self._parse_system_row(row, point)
        # A row that adds no items may have an old parent without implying a rewind.
        if point != parent or point.is_sibling_of(state.point):
            state.point = point
        return point

    def _find_parent_point(self, row: schema.Row) -> ConversationPoint:
        state = self.state
        parent = self._find_root_point(row) if row.parent_uuid is None else state.points.get(row.parent_uuid)
        if parent is None and row.parent_uuid and not self.parsed.requests and (row.message or not state.points):
            # A second missing parent indicates a plan from another session, whose window is not inherited.
            state.is_history_missing = not state.points
        return state.point if parent is None or self._is_parallel_branch(parent) else parent

    def _is_parallel_branch(self, parent: ConversationPoint) -> bool:
        parsed = self.parsed
        predates_compaction = parsed.has_pending_compaction and parent.item < parsed.compactions[-1].item_index
        return parent.is_sibling_of(self.state.point) and not predates_compaction

    def _find_root_point(self, row: schema.Row) -> ConversationPoint | None:
        """Return the point before a row that has no parent, or None if it continues from the current point.

        Such a row follows a compaction, a `/clear`, or a rewind to the start of the conversation.
        """
        point = self.state.point
        is_continuation = row.subtype == "compact_boundary" or row.is_compact_summary or row.type == "assistant"
        if point.request_index == NO_INDEX or is_continuation:
            return None
        if row.session_id != self.parsed.session_id:
            self.state.point = self._append_removal(point, Removal(restarts_window=True))
            return None
        return ConversationPoint()

    def _append_items(
        self, items: list[Item], row: schema.Row, point: ConversationPoint, offset: int
    ) -> ConversationPoint:
        """Append the `items` of `row` after `point`, and return the point after them."""
        if not items:
            return point
        session_items, index = self.parsed.items, point.item
        self.state.row_items[row.uuid] = ItemRange(len(session_items), len(session_items) + len(items))
        for item in items:
            item.previous_item, item.text_row = index, offset
            index = len(session_items)
            if item.row == NO_INDEX:
                item.row = offset
            if item.type == CALL:
                self.state.calls[item.tool_use_id] = index
                self.state.launches[item.tool_use_id] = point.request_index
                self.state.has_calls = True
            elif item.type == PROMPT:
                text = (
                    values.parse_string(row.attachment.get("prompt")) if row.attachment else row.blocks[item.block].text
                )
                launches.link_return(self.state, index, item, text)
                commands.record_slash_command(self.state, index, text)
            session_items.append(item)
        return ConversationPoint(point.request_index, point.turn, index)

    def _append_removal(self, point: ConversationPoint, removal: Removal) -> ConversationPoint:
        """Append an EVENT item for `removal` after `point`, and return the point after it."""
        item_index = self.parsed.add_item(Item(EVENT, "", "", 0, previous_item=point.item))
        self.state.removals[item_index] = removal
        return ConversationPoint(point.request_index, point.turn, item_index)

    def _parse_response(self, row: schema.Row, point: ConversationPoint, offset: int) -> ConversationPoint:
        request = parse_request(row)
        if request is None:
            return point
        response_point = self.collector.add_response(row, request, point)
        if response_point is None:
            return self.state.point
        return self._append_items(build_response_items(row, self.parsed.project), row, response_point, offset)

    def _parse_attachment(
        self, row: schema.Row, attachment: values.JsonDict, point: ConversationPoint, offset: int
    ) -> ConversationPoint:
        parsed, state = self.parsed, self.state
        if "identity" in attachment and (
            model := values.parse_string(values.parse_dict(attachment["identity"]).get("modelId"))
        ):
            parsed.long_context = "[1m]" in model.lower()
        if isinstance(queued_prompt := attachment.get("prompt"), str):
            launches.record_notification(parsed, queued_prompt)
        commands.record_attachment(parsed, state, attachment)
        if row.rendered is not None:
            state.rendering_version = row.version
        elif state.rendering_version == row.version:
            return point  # this client version records every rendered attachment, so this one was not sent
        return self._append_items(build_attachment_items(row, attachment, parsed.project), row, point, offset)

    def _parse_system_row(self, row: schema.Row, point: ConversationPoint) -> ConversationPoint:
        if row.subtype == "compact_boundary":
            return self._record_compaction(row, row.compact_metadata or schema.CompactMetadata(), point)
        if row.microcompact_metadata:
            cleared_ids = row.microcompact_metadata.compacted_tool_ids
            return self._append_removal(point, Removal(restarts_window=False, cleared_results=cleared_ids))
        self._parse_notice(row, point)
        return point

    def _parse_notice(self, row: schema.Row, point: ConversationPoint) -> None:
        parsed = self.parsed
        if row.tag == "compacted_while_away" and parsed.compactions:
            parsed.compactions[-1].idle = True
        elif row.tag == "auto_compact_window" and (window := context_table.parse_window_notice(row.content or "")):
            parsed.notices.append(WindowNotice(point.request_index, "", window, None))
        elif row.subtype == "local_command":
            commands.record_command_use(self.state, row.content or "")
            commands.record_forked_skill(parsed, self.state, point, row.content or "")
            parsed.chosen_model = commands.parse_selected_model(row.content or "") or parsed.chosen_model

    def _record_compaction(
        self, row: schema.Row, boundary: schema.CompactMetadata, point: ConversationPoint
    ) -> ConversationPoint:
        parsed, state = self.parsed, self.state
        uuids = _find_preserved_rows(boundary, list(state.row_items))
        state.row_items = {uuid: state.row_items[uuid] for uuid in uuids if uuid in state.row_items}
        state.points.update((uuid, None) for uuid in uuids if uuid in state.points)
        parsed.compactions.append(
            Compaction(
                at=schema.parse_timestamp(row.timestamp),
                trigger=boundary.trigger,
                tokens_before=None if boundary.pre_tokens is None else round(boundary.pre_tokens),
                item_index=len(parsed.items),
                seconds=values.parse_epoch((boundary.duration_ms or 0) / 1000),
            )
        )
        preserved = [
            index for item_range in state.row_items.values() for index in range(item_range.start, item_range.stop)
        ]
        state.calls = {parsed.items[index].tool_use_id: index for index in preserved}
        state.calls.pop("", None)
        return self._append_removal(
            point, Removal(restarts_window=True, compaction=len(parsed.compactions) - 1, preserved=preserved)
        )

    def _parse_user_row(self, row: schema.Row, point: ConversationPoint, offset: int) -> ConversationPoint:
        items, has_result = [], False
        for index, block in enumerate(row.blocks):
            has_result |= bool(block.tool_use_id)
            items += self._parse_user_block(row, block, index)
        if has_result:
            point = self.state.point  # a rewind never targets a tool result
            self.state.has_results = True
        elif row.is_compact_summary:
            if point.request_index != NO_INDEX and not self.parsed.has_pending_compaction:
                # The oldest clients write no boundary row.
                point = self._record_compaction(row, schema.CompactMetadata(), point)
        elif self._is_turn_start(row, items):
            self.state.prompt_id = row.prompt_id or ""
            self.state.turn_count += 1
            point = ConversationPoint(point.request_index, self.state.turn_count, point.item)
        return self._append_items(items, row, point, offset)

    def _parse_user_block(self, row: schema.Row, block: schema.Block, index: int) -> list[Item]:
        items = self._parse_tool_result(row, block) if block.tool_use_id else [self._parse_content_block(row, block)]
        for item in items:
            item.block = index
        return items

    def _is_turn_start(self, row: schema.Row, items: list[Item]) -> bool:
        state = self.state
        if not row.prompt_id:
            return any(item.type == PROMPT for item in items)
        # A typed slash command can reuse the previous prompt id, as do all prompts copied by a fork.
        is_typed = any(item.label == TYPED_PROMPT_LABEL for item in items) and not state.has_calls
        return is_typed or row.prompt_id != state.prompt_id

    def _parse_tool_result(self, row: schema.Row, block: schema.Block) -> list[Item]:
        call = self._find_call(block.tool_use_id)
        if call and call.group in launches.BACKGROUND_TOOLS:
            launches.record_background_task(self.state, row, call)
        if call and call.group in launches.LAUNCHING_TOOLS:
            launches.record_launch(self.parsed, self.state, row, call)
        elif call and call.group == commands.WEB_SEARCH_TOOL:
            commands.record_web_searches(self.parsed, self.state, row)
        return build_result_items(block, call)

    def _parse_content_block(self, row: schema.Row, block: schema.Block) -> Item:
        """Return the item for a block of a user row that is not a tool result."""
        parsed, state = self.parsed, self.state
        text = block.text
        commands.record_command_use(state, text)
        if row.is_meta or text.startswith("<local-command"):
            self._parse_command_output(text)
        elif text.startswith(PLAN_PROMPT_PREFIX) and not parsed.requests:
            state.is_history_missing = False
        else:
            launches.record_notification(parsed, text)
        previous_item = parsed.items[-1] if row.is_meta and parsed.items else None
        if previous_item and block.type == "document" and previous_item.group == "Read":
            return build_document_item(block, previous_item)
        if previous_item and previous_item.skill and previous_item.type is not SKILLS and not block.source:
            return build_skill_item(block, previous_item.skill)
        item = build_user_item(block, row, self._find_call(row.source_tool_use_id))
        item.skill = commands.parse_skill_name(text)
        return item

    def _parse_command_output(self, text: str) -> None:
        self.parsed.chosen_model = commands.parse_selected_model(text) or self.parsed.chosen_model
        if context_table.TABLE_HEADING in text[:80]:
            table = context_table.parse_context_table(text)
            is_applied = table and self.collector.apply_table(table, context_table.COUNT_SOURCE_CONTEXT)
            self.state.pending_table = None if is_applied else table

    def _find_call(self, tool_use_id: str) -> Item | None:
        index = self.state.calls.get(tool_use_id)
        return None if index is None else self.parsed.items[index]


def _parse_metadata_row(parsed: ParsedSession, state: ParserState, row: schema.Row, offset: int) -> None:
    """Parse a row that is not part of the conversation: a shape, request record, cost total, directory or title."""
    if row.shape:
        state.latest_shape = row.shape_hash
        if row.shape_hash not in state.shapes:
            state.shapes[row.shape_hash] = shapes.parse_shape(row.shape)
            state.shape_rows[row.shape_hash] = offset
    elif row.type == "api-request":
        _record_sent_request(state, row)
    elif row.type == "cost-state" and row.total_cost_usd is not None:
        since, at = values.parse_epoch((row.start_time or 0) / 1000), schema.parse_timestamp(state.last_timestamp)
        until = values.parse_epoch(since + row.total_duration / 1000) if since and row.total_duration else None
        parsed.totals.append(
            ClientTotal(len(parsed.requests), row.total_cost_usd, since, row.has_unknown_model_cost, at, until)
        )
    elif row.type == "fork-context-ref":  # a forked subagent inherits its parent's whole window
        state.is_history_missing = True
    elif row.type == "agent-setting":
        state.main_agent = row.agent_setting[:MAX_LABEL_LENGTH]
    elif row.relocated_cwd or row.worktree_session:
        _record_directory(parsed, row)
    else:
        _record_title(parsed, state, row, offset)


def _record_directory(parsed: ParsedSession, row: schema.Row) -> None:
    if worktree := row.worktree_session:
        if worktree.worktree_path and worktree.original_cwd:
            parsed.worktrees[values.parse_string(worktree.worktree_path)] = values.parse_string(worktree.original_cwd)
    elif not parsed.relocations or parsed.relocations[-1].directory != values.parse_string(row.relocated_cwd):
        parsed.relocations.append(Relocation(len(parsed.requests), values.parse_string(row.relocated_cwd)))


def _record_sent_request(state: ParserState, row: schema.Row) -> None:
    betas = row.params.betas if row.params else []
    state.sent_requests[row.id] = SentRequest(row.shape_hash, betas, schema.parse_timestamp(row.timestamp))
    if len(state.sent_requests) > MAX_SENT_REQUESTS:
        del state.sent_requests[next(iter(state.sent_requests))]


def _record_title(parsed: ParsedSession, state: ParserState, row: schema.Row, offset: int) -> None:
    if row.custom_title or (row.ai_title and not state.has_custom_title):
        parsed.title_row, state.has_custom_title = offset, bool(row.custom_title)


def _find_preserved_rows(boundary: schema.CompactMetadata, uuids: list[str]) -> list[str]:
    """Return the uuids of the preserved rows. If `boundary` has only the first and last, slice `uuids`."""
    if boundary.preserved_messages and boundary.preserved_messages.uuids:
        return boundary.preserved_messages.uuids
    segment = boundary.preserved_segment
    if segment is None or segment.head_uuid not in uuids:
        return []
    end = uuids.index(segment.tail_uuid) + 1 if segment.tail_uuid in uuids else len(uuids)
    return uuids[uuids.index(segment.head_uuid) : end]
