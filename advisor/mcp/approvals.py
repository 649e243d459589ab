"""Asks the user, through their MCP client, to approve a call."""

import secrets

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from stoker.tools.errors import StokerError

_KEY = "approval"
# Accepting is the answer, so the form has no field.
_FORM = {"type": "object", "properties": {}}
_CANNOT_ASK = (
    "Not run: it needs the user's approval, and this client cannot ask for it. The user can run it "
    "in a terminal, or start the server as `stoker mcp --yes` and approve calls in the client."
)


class Approvals:
    def __init__(self) -> None:
        # The texts that await an answer, each by a token that is good for one answer.
        self._asked: dict[str, str] = {}

    async def ask(
        self, text: str, request: ServerRequestContext[None], params: types.CallToolRequestParams
    ) -> bool | types.InputRequiredResult:
        """Returns the user's answer, or the question that the client must call again with."""
        abilities = request.session.client_capabilities
        forms = abilities.elicitation if abilities else None
        if forms is None or (forms.form is None and forms.url is not None):
            raise StokerError(f"{_CANNOT_ASK}\n{text}")
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            try:
                result = await request.session.elicit_form(text, _FORM, request.request_id)
            except MCPError as error:
                raise StokerError(f"{_CANNOT_ASK}\n{text}") from error
            return result.action == "accept"
        answer = (params.input_responses or {}).get(_KEY)
        was_asked = self._asked.pop(params.request_state or "", None) == text
        if was_asked and isinstance(answer, types.ElicitResult):
            return answer.action == "accept"
        token = secrets.token_hex(16)
        self._asked[token] = text
        form = types.ElicitRequestFormParams(message=text, requested_schema=_FORM)
        return types.InputRequiredResult(
            input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=token
        )
