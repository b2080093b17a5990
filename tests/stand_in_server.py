"""A server on loopback that speaks enough of Ollama's and OpenAI's protocols."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        answer = self.server.answer(body)
        with suppress(ConnectionError):
            if isinstance(answer, tuple):
                self._send(answer[0], "application/json", json.dumps({"error": answer[1]}), *answer[2:])
            elif isinstance(answer, int):
                self._send(answer, "application/json", json.dumps({"error": {"message": "not today"}}))
            elif isinstance(answer, bytes):
                self._send(200, "text/html" if answer.startswith(b"<") else "text/event-stream", answer.decode())
            elif isinstance(answer, dict):
                self._call(answer)
            elif self.path.startswith("/api/"):
                self._ollama(answer, body)
            else:
                self._openai(answer, body)

    def _call(self, function):
        if self.path.startswith("/api/"):
            reply = {
                "message": {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
                "done": True,
            }
        else:
            function = function | {"arguments": json.dumps(function["arguments"])}
            call = {"id": f"call_{len(self.server.requests)}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
            reply = {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
        self._send(200, "application/json", json.dumps(reply))

    def _ollama(self, answer, body):
        def event(text):
            return {"message": {"role": "assistant", "content": text}} if "messages" in body else {"response": text}

        end = {"done": True, "done_reason": "stop", "eval_count": len(answer)}
        end["prompt_eval_count"] = 7 + len(body.get("suffix", ""))
        if not body["stream"]:
            return self._send(200, "application/json", json.dumps(event(answer) | end))
        events = [*(event(letter) | {"done": False} for letter in answer), event("") | end]
        self._send(200, "application/x-ndjson", "".join(f"{json.dumps(one, ensure_ascii=False)}\n" for one in events))

    def _openai(self, answer, body):
        def event(text, reason):
            part = (
                {"delta" if body["stream"] else "message": {"content": text}} if "messages" in body else {"text": text}
            )
            return {"choices": [part | {"finish_reason": reason}]}

        usage = {"usage": {"prompt_tokens": 7 + len(body.get("suffix", "")), "completion_tokens": len(answer)}}
        if not body["stream"]:
            return self._send(200, "application/json", json.dumps(event(answer, "stop") | usage, indent=1))
        events = [*(event(letter, None) for letter in answer), event(None, "stop"), {"choices": []} | usage]
        lines = [": ping", *(f"data: {json.dumps(one)}" for one in events), "data: [DONE]"]
        self._send(200, "text/event-stream", "".join(f"{line}\n\n" for line in lines))

    def _send(self, status, kind, text, retry_after=None):
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer):
    """`answer` turns a request's body into the model's text, an HTTP status, (status, error) or raw bytes.

    A dict with a `name` and `arguments` is sent as a tool call. A third item after the error is sent as Retry-After.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
