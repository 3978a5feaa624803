"""Serves `shippy_queue_jobs` from queue.json, as Kubernetes' external metrics API."""

import http.server
import json
import ssl

VERSION = "external.metrics.k8s.io/v1beta1"
METRIC = "shippy_queue_jobs"


class Adapter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        if path == f"/apis/{VERSION}":
            resource = {"name": METRIC, "namespaced": True, "kind": "ExternalMetricValueList", "verbs": ["get"]}
            answer = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": VERSION, "resources": [resource]}
        elif path == f"/apis/{VERSION}/namespaces/shippy/{METRIC}":
            with open("queue.json") as file:
                queue = json.load(file)
            items = [{"metricName": METRIC, "metricLabels": {"state": it}, "value": str(queue[it])} for it in queue]
            answer = {"kind": "ExternalMetricValueList", "apiVersion": VERSION, "items": items}
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8443), Adapter)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("certificate.pem", "key.pem")
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
