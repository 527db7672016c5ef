//! Guesses where clients enter a Compose project: at which service, on which port, and with which protocol.

use super::compose::ComposeService;
use serde_json::Value;

/// A popular server that can be recognised by its image or its port.
struct WellKnownServerImage {
    images: &'static [&'static str],
    port: u16,
    /// The kind of workload that speaks the server's protocol, if faultload has one.
    workload: Option<&'static str>,
}

/// The web servers that usually stand in front of other services.
const FRONT_IMAGES: &[&str] = &["nginx", "httpd", "caddy", "traefik", "haproxy", "envoy", "varnish", "openresty"];

const KNOWN_SERVERS: [WellKnownServerImage; 9] = [
    WellKnownServerImage { images: FRONT_IMAGES, port: 80, workload: Some("http") },
    WellKnownServerImage { images: &["redis", "valkey"], port: 6379, workload: Some("redis") },
    WellKnownServerImage { images: &["etcd"], port: 2379, workload: Some("etcd") },
    WellKnownServerImage { images: &["postgres", "postgresql", "postgis"], port: 5432, workload: Some("postgres") },
    WellKnownServerImage { images: &["mysql", "mariadb"], port: 3306, workload: None },
    WellKnownServerImage { images: &["mongo"], port: 27017, workload: None },
    WellKnownServerImage { images: &["rabbitmq"], port: 5672, workload: None },
    WellKnownServerImage { images: &["kafka"], port: 9092, workload: None },
    WellKnownServerImage { images: &["memcached"], port: 11211, workload: None },
];

/// Words in the image names of the consoles and monitors that run beside an application, and are not its entrance.
const TOOL_IMAGES: [&str; 17] = [
    "adminer",
    "pgadmin",
    "phpmyadmin",
    "mongo-express",
    "redis-commander",
    "redisinsight",
    "kafka-ui",
    "mailhog",
    "mailpit",
    "grafana",
    "prometheus",
    "kibana",
    "jaeger",
    "zipkin",
    "portainer",
    "cadvisor",
    "exporter",
];

/// The ports on which web applications usually listen, the likeliest first.
const HTTP_PORTS: [u16; 10] = [80, 8080, 8000, 3000, 5000, 8081, 8888, 4000, 4200, 5173];

/// Ports above 1023 that are known not to speak plain HTTP: those of databases, message brokers, TLS and debuggers.
const OTHER_PROTOCOL_PORTS: [u16; 29] = [
    1025, 1433, 1521, 1883, 2181, 2222, 2380, 4222, 4317, 4369, 5005, 5044, 5353, 5671, 5678, 6443, 7687, 8443, 8883,
    9042, 9093, 9229, 9230, 9300, 9443, 25565, 26379, 33060, 50051,
];

/// The place at which a workload reaches a Compose project.
pub struct ComposeEntrance<'a> {
    pub service: &'a ComposeService,
    /// The port inside the service's container.
    pub port: u16,
    /// The kind of workload that speaks the port's protocol.
    pub workload: &'static str,
}

/// Returns the container's port from an entry of a service's `ports` or `expose`, if that entry is for TCP.
fn container_port(entry: &Value) -> Option<u16> {
    let entry = entry.get("target").map_or(Some(entry), |port| (entry["protocol"] != "udp").then_some(port))?;
    let text = entry.as_str().map_or(entry.to_string(), String::from);
    text.trim_end_matches("/tcp").rsplit(':').next()?.split('-').next()?.parse().ok()
}

/// Guesses the kind of workload for a port. A high port that is not well known is taken for HTTP.
fn workload_for(port: u16) -> Option<&'static str> {
    let may_be_http = port == 81 || (port >= 1024 && !OTHER_PROTOCOL_PORTS.contains(&port));
    KNOWN_SERVERS.iter().find(|known| known.port == port).map_or(may_be_http.then_some("http"), |known| known.workload)
}

/// Whether any text within a value has `host` as a word of its own, as `postgres://db:5432` has `db`.
fn mentions_host(value: &Value, host: &str) -> bool {
    match value {
        Value::String(text) => {
            text.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c)).any(|word| word == host)
        }
        Value::Array(items) => items.iter().any(|item| mentions_host(item, host)),
        Value::Object(table) => table.values().any(|item| mentions_host(item, host)),
        _ => false,
    }
}

impl ComposeService {
    fn ports(&self, key: &str) -> Vec<u16> {
        self.details[key].as_array().into_iter().flatten().filter_map(container_port).collect()
    }

    /// The name of the service's image, without its registry and its tag. It is empty for a service that is only built.
    fn image_name(&self) -> &str {
        let image = self.details["image"].as_str();
        image.and_then(|image| image.rsplit('/').next()?.split([':', '@']).next()).unwrap_or_default()
    }

    /// Guesses the port that clients use. It prefers the image's usual port, then one that a workload can speak to,
    /// then a published one, and then the usual ports of web applications.
    pub(super) fn port(&self) -> Option<u16> {
        let usual = KNOWN_SERVERS.iter().find(|known| known.images.contains(&self.image_name()));
        let published = self.ports("ports");
        let given = published.iter().copied().chain(self.ports("expose")).filter(|&port| port != 443);
        let best = given.min_by_key(|&port| {
            let http_rank = HTTP_PORTS.iter().position(|&usual| usual == port).unwrap_or(HTTP_PORTS.len());
            let is_usual = usual.is_some_and(|known| known.port == port);
            (!is_usual, workload_for(port).is_none(), !published.contains(&port), http_rank)
        });
        best.or(usual.map(|known| known.port))
    }

    /// Whether the service's definition says that it uses `other`.
    fn uses(&self, other: &Self) -> bool {
        let is_awaited = self.details["depends_on"].get(&other.name).is_some();
        let is_named = |key: &&str| mentions_host(&self.details[*key], &other.name);
        self.name != other.name && (is_awaited || ["depends_on", "links", "environment"].iter().any(is_named))
    }

    /// Lists the services that this one uses, directly or through others, the nearest first.
    pub(super) fn dependencies<'a>(&'a self, all: &[&'a Self]) -> Vec<&'a Self> {
        let mut found = vec![self];
        let mut next = 0;
        while let Some(&user) = found.get(next) {
            for &service in all {
                if user.uses(service) && found.iter().all(|known| known.name != service.name) {
                    found.push(service);
                }
            }
            next += 1;
        }
        found.split_off(1)
    }
}

impl<'a> ComposeEntrance<'a> {
    /// Finds the likeliest entrance among the services, if any has a port that a workload can speak to.
    pub fn find(services: &[&'a ComposeService]) -> Option<Self> {
        let candidates = services.iter().filter_map(|&service| {
            let port = service.port()?;
            Some(Self { service, port, workload: workload_for(port)? })
        });
        // Of equals, the first in the file is taken.
        candidates.rev().max_by_key(|entrance| {
            let service = entrance.service;
            let is_tool = TOOL_IMAGES.iter().any(|tool| service.image_name().contains(tool));
            let is_published = service.ports("ports").contains(&entrance.port);
            // A proxy may find its back ends in a file or through labels, so that it seems to use no other service.
            let is_front = is_published && FRONT_IMAGES.contains(&service.image_name());
            let dependencies = service.dependencies(services).len();
            (!is_tool, entrance.workload == "http", is_published, is_front, dependencies, entrance.port == 80)
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use serde_json::json;

    /// Makes the services of a project from the table `services` of its Compose file.
    pub fn services(table: Value) -> Vec<ComposeService> {
        let Value::Object(table) = table else { panic!("{table} is no table") };
        table
            .into_iter()
            .map(|(name, details)| ComposeService { group: name.clone(), name, count: 1, details })
            .collect()
    }

    fn entrance(table: Value) -> Option<String> {
        let all = services(table);
        let found = ComposeEntrance::find(&Vec::from_iter(&all))?;
        Some(format!("{}://{}:{}", found.workload, found.service.name, found.port))
    }

    #[test]
    fn the_port_is_the_containers_in_every_way_to_write_it() {
        let entries = json!([80, "81", "8080:82/tcp", "127.0.0.1:1:83", "84-86", {"published": 1, "target": 85},
            "53:53/udp", {"target": 53, "protocol": "udp"}]);
        assert_eq!(
            Vec::from_iter(entries.as_array().unwrap().iter().filter_map(container_port)),
            [80, 81, 82, 83, 84, 85]
        );
    }

    #[test]
    fn ports_of_other_protocols_are_passed_over() {
        for (service, expected) in [
            (json!({ "ports": ["53:53/tcp", "53:53/udp", "8053:80"] }), Some("http://s:80")),
            (json!({ "ports": ["2222:22", "3000:3000"] }), Some("http://s:3000")),
            (json!({ "ports": ["9229:9229", "443:443", "7001:7001"] }), Some("http://s:7001")),
            (json!({ "ports": ["7001:7001"], "expose": [8080] }), Some("http://s:7001")),
            (json!({ "image": "traefik:3", "ports": ["8080:8080", "80:80"] }), Some("http://s:80")),
            (json!({ "image": "quay.io/coreos/etcd:v3", "ports": [2380, 2379] }), Some("etcd://s:2379")),
            (json!({ "image": "redis" }), Some("redis://s:6379")),
            (json!({ "image": "rabbitmq:management", "ports": [15672, 5672] }), None),
            (json!({ "ports": ["25:25", "53:53"] }), None),
        ] {
            assert_eq!(entrance(json!({ "s": service })).as_deref(), expected, "{service}");
        }
    }

    #[test]
    fn the_entrance_is_the_service_in_front_of_the_others_and_no_console() {
        let api = json!({ "ports": [8000], "depends_on": { "db": {} } });
        let db = json!({ "image": "postgres", "ports": [5432] });
        for (front, expected) in [
            (json!({ "ports": [3000], "depends_on": { "api": {} } }), "http://front:3000"),
            (json!({ "ports": [3000], "depends_on": ["api"] }), "http://front:3000"),
            (json!({ "ports": [3000], "links": ["api:backend"] }), "http://front:3000"),
            (json!({ "ports": [3000], "environment": { "URL": "http://api:8000/" } }), "http://front:3000"),
            (json!({ "image": "nginx:1", "ports": [80] }), "http://front:80"),
            (json!({ "image": "nginx:1" }), "http://api:8000"),
            (json!({ "image": "dpage/pgadmin4", "ports": [80], "depends_on": ["api"] }), "http://api:8000"),
        ] {
            assert_eq!(entrance(json!({ "api": api, "db": db, "front": front })).unwrap(), expected, "{front}");
            assert_eq!(entrance(json!({ "front": front, "db": db, "api": api })).unwrap(), expected, "{front}");
        }
    }
}
