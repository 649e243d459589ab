"""A Chat Completions and Responses server on the loopback interface that replies from a script."""

import io
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str = ""
    # Each is a tool's name and its arguments as they go on the wire.
    calls: list[tuple[str, str]] = field(default_factory=list)
    status: int = 200
    # Sends the text, then keeps the stream open until the server closes.
    stalls: bool = False
    # Sends the text, then closes the connection in the middle of the body.
    drops: bool = False
    finish_reason: str = "stop"
    # Input and output tokens, which are sent only to a client that asks for them.
    tokens: tuple[int, int] | None = None
    # DeepSeek's `reasoning_content`, or the encrypted reasoning of the Responses API.
    reasoning: str | None = None
    # Gemini's thought signature. Its calls come whole, and with no index.
    signature: str | None = None
    # The parameter that an error blames.
    param: str | None = None


def call(tool, **arguments):
    return Reply(calls=[(tool, json.dumps(arguments))])


class Endpoint:
    """Each entry of `script` is a Reply, a text, or a function from the request to either."""

    def __init__(self, *script):
        self.script = list(script)
        self.requests = []
        self.paths = []
        self.authorizations = []
        # As real servers do, which a stalling or dropping reply cannot.
        self.keeps_alive = False
        self.open_connections = 0
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def sent(self, role):
        """The contents of that role's messages in the latest request."""
        messages = self.requests[-1]["messages"]
        return [message["content"] for message in messages if message["role"] == role]

    def next_reply(self, request):
        self.requests.append(request)
        if problem := _protocol_problem(request.get("messages", [])):
            return Reply(problem, status=400)
        if not self.script:
            return Reply("The script has ended.", status=400)
        reply = self.script.pop(0)
        reply = reply(request) if callable(reply) else reply
        return Reply(reply) if isinstance(reply, str) else reply


def _protocol_problem(messages):
    """Real servers refuse a history in which calls and results do not pair up."""
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "A tool message answers no call."
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "A tool call has no result."
        else:
            waiting = {call["id"] for call in message.get("tool_calls", [])}
    return None


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.endpoint.open_connections += 1
        try:
            super().handle()
        finally:
            self.server.endpoint.open_connections -= 1

    def do_POST(self):
        endpoint = self.server.endpoint
        endpoint.paths.append(self.path)
        endpoint.authorizations.append(self.headers["Authorization"])
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = endpoint.next_reply(json.loads(body))
        self.protocol_version = "HTTP/1.1" if endpoint.keeps_alive else "HTTP/1.0"
        self.send_response(reply.status)
        if reply.status != 200:
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            error = {"message": reply.text, "param": reply.param}
            self.end_headers()
            self.wfile.write(json.dumps({"error": error}).encode())
            return
        self.send_header("Content-Type", "text/event-stream")
        if endpoint.keeps_alive:
            self._send_whole(reply)
            return
        if reply.drops:
            self.send_header("Content-Length", "1000000")
        self.end_headers()
        self._stream(reply)

    def _send_whole(self, reply):
        connection, self.wfile = self.wfile, io.BytesIO()
        self._stream(reply)
        body, self.wfile = self.wfile.getvalue(), connection
        self.send_header("Connection", "keep-alive")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, reply):
        if self.path.endswith("/responses"):
            self._stream_response(reply)
            return
        self._send({"role": "assistant", "content": ""})
        for word in re.findall(r"\s*\S+", reply.reasoning or ""):
            self._send({"reasoning_content": word})
        for word in re.findall(r"\s*\S+", reply.text):
            self._send({"content": word})
        if reply.stalls:
            self.server.endpoint.closing.wait()
        if reply.stalls or reply.drops:
            return
        for index, (name, arguments) in enumerate(reply.calls):
            # The IDs repeat from reply to reply, as they do on some local servers.
            start = {"id": f"call_{index}", "type": "function", "function": {"name": name}}
            if reply.signature:
                start["function"]["arguments"] = arguments
                if index == 0:
                    start["extra_content"] = {"google": {"thought_signature": reply.signature}}
                self._send({"tool_calls": [start]})
                continue
            self._send({"tool_calls": [{"index": index, **start}]})
            for piece in (arguments[:5], arguments[5:]):
                self._send({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        self._send({}, "tool_calls" if reply.calls else reply.finish_reason)
        if reply.tokens and self.server.endpoint.requests[-1].get("stream_options"):
            names = ("prompt_tokens", "completion_tokens", "total_tokens")
            counts = (*reply.tokens, sum(reply.tokens))
            self._send_chunk(choices=[], usage=dict(zip(names, counts, strict=True)))
        self.wfile.write(b"data: [DONE]\n\n")

    def _stream_response(self, reply):
        request, number = self.server.endpoint.requests[-1], len(self.server.endpoint.requests)
        items = []
        if reply.reasoning:
            items.append({"type": "reasoning", "id": f"rs_{number}", "summary": []})
            if "reasoning.encrypted_content" in request.get("include", ()):
                items[0]["encrypted_content"] = reply.reasoning
        if reply.text:
            part = {"type": "output_text", "text": reply.text, "annotations": []}
            items.append(
                {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}
            )
        for index, (name, arguments) in enumerate(reply.calls):
            ids = {"id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
            items.append({"type": "function_call", "name": name, "arguments": arguments, **ids})
        response = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": "m"}
        self._send_event("created", response={**response, "output": [], "status": "in_progress"})
        for index, item in enumerate(items):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"message": {"content": []}, "function_call": {"arguments": ""}}
            start = {key: value for key, value in item.items() if key != "encrypted_content"}
            self._send_event("output_item.added", item=start | empty.get(item["type"], {}), **at)
            if item["type"] == "message":
                self._send_event("output_text.delta", delta=reply.text, content_index=0, **at)
            elif item["type"] == "function_call":
                self._send_event("function_call_arguments.delta", delta=item["arguments"], **at)
            self._send_event("output_item.done", item=item, **at)
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._send_event(status, response={**response, "output": items, "status": status})

    def _send_event(self, name, **fields):
        event = json.dumps({"type": f"response.{name}", **fields})
        self.wfile.write(f"event: response.{name}\ndata: {event}\n\n".encode())

    def _send(self, delta, finish_reason=None):
        self._send_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _send_chunk(self, **fields):
        chunk = {
            "id": f"reply-{len(self.server.endpoint.requests)}",
            "object": "chat.completion.chunk",
            "created": 0,
            "model": "scripted",
            **fields,
        }
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass
