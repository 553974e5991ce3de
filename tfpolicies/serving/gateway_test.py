"""Headers, tokens and certificates, through a TLS gateway in front of the stand-in."""

import concurrent.futures
import http.server
import pathlib
import ssl
import tempfile
import threading

import grpc
import numpy as np
import trustme
import urllib3
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks, testing

_BOX = spaces.Box(-1, 3, (2,))
_CREDENTIALS = dict(token="s3cret", headers={"X-Team": "robots"})


def _admits(headers):
    return (headers.get("authorization"), headers.get("x-team")) == ("Bearer s3cret", "robots")


class GatewayTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        cls.policy = tfpolicies.ActorPolicy(_BOX, _BOX, networks.MLP((4,)))
        server = cls.enter_context(testing.StandInServer(tfpolicies.export(cls.policy, folder)))
        authority, cls.ca_file = trustme.CA(), folder / "ca.pem"
        authority.cert_pem.write_to_path(cls.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        cls.urls = {
            "https": f"https://127.0.0.1:{cls.start_rest(server.rest_url, certificate)}",
            "grpcs": f"grpcs://127.0.0.1:{cls.start_grpc(server.grpc_url, certificate)}",
        }

    @classmethod
    def start_rest(cls, upstream, certificate):
        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, data = 401, b"who are you"
                if _admits(self.headers):
                    reply = urllib3.request(self.command, upstream + self.path, body=body)
                    status, data = reply.status, reply.data
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_POST = do_GET

        server = cls.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(context)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cls.addClassCleanup(server.shutdown)
        return server.server_port

    @classmethod
    def start_grpc(cls, upstream, certificate):
        address, direct = upstream.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]
        channel = cls.enter_context(grpc.insecure_channel(address, direct))

        class Handler(grpc.GenericRpcHandler):
            def service(self, call):
                def forward(request, context):
                    if not _admits(dict(call.invocation_metadata)):
                        context.abort(grpc.StatusCode.UNAUTHENTICATED, "who are you")
                    return channel.unary_unary(call.method)(request)

                return grpc.unary_unary_rpc_method_handler(forward)

        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [Handler()])
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        server.start()
        cls.addClassCleanup(server.stop, 0)
        return port

    def connect(self, scheme, **options):
        options = {"ca_file": self.ca_file, "retries": 0, **options}
        return self.enter_context(tfpolicies.RemotePolicy(self.urls[scheme], "policy", **options))

    @parameterized.parameters("https", "grpcs")
    def test_it_acts_only_with_the_right_credentials_and_authority(self, scheme):
        action = self.connect(scheme, **_CREDENTIALS).actions([1, 2], seed=0)
        np.testing.assert_allclose(action, self.policy.actions([1, 2], seed=0), atol=1e-6)
        with self.assertRaisesRegex(PermissionError, "Model 'policy'.*who are you"):
            self.connect(scheme, token="wrong")
        with self.assertRaisesRegex(ConnectionError, "(?i)certificate"):
            self.connect(scheme, **_CREDENTIALS, ca_file=None)

    @parameterized.parameters(
        (dict(token="s3cret\n"), ValueError, "token: expected"),
        (dict(headers={"a b": "s3cret"}), ValueError, "headers: expected names"),
        (dict(headers=["s3cret"]), TypeError, "headers: expected a mapping"),
        (dict(headers={"authorization": "s3cret"}, token="s3cret"), ValueError, "got both"),
        (dict(ca_file="missing.pem"), FileNotFoundError, "ca_file: cannot read missing.pem"),
        (dict(ca_file=__file__), ValueError, "expected PEM"),
    )
    def test_bad_options_are_named_and_no_secret_is_quoted(self, options, error, message):
        with self.assertRaisesRegex(error, message) as raised:
            self.connect("https", **options)
        self.assertNotIn("s3cret", str(raised.exception))


if __name__ == "__main__":
    absltest.main()
