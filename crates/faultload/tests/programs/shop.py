"""A small shop that keeps its orders in Redis. A signed-in user can place an order, and look at their own."""

import json
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import redis

store = redis.Redis("redis")


class Shop(BaseHTTPRequestHandler):
    def reply(self, status, content, cookie=None):
        self.send_response(status)
        if cookie:
            self.send_header("Set-Cookie", cookie)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.path == "/login":
            return self.reply(200, {}, f"user={parse_qs(body)['user'][0]}; Path=/; Secure; HttpOnly")
        user = SimpleCookie(self.headers.get("Cookie", "")).get("user")
        if not user:
            return self.reply(401, {})
        try:
            if self.command == "POST":
                number = store.incr("orders")
                store.set(f"/orders/{number}/{user.value}", body)
                return self.reply(201, {"id": number})
            order = store.get(f"{self.path}/{user.value}")
            return self.reply(200, json.loads(order)) if order else self.reply(404, {})
        except redis.RedisError:
            return self.reply(500, {})

    do_GET = do_POST = serve

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 512
ThreadingHTTPServer(("", 8000), Shop).serve_forever()
