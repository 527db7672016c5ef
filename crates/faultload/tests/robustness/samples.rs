//! A small valid file of each kind that faultload reads.

pub const EDN: &str = r#"; A stale read.
[{:process 0, :type :invoke, :f :write, :value [:é 1], :time 10}
 {:process :nemesis, :type :info, :f :start, :value #{"n1" \a #inst "2020"}}
 {:process 0, :type :ok, :f :write, :value [:é 1]} #_ gone
 #jepsen.Op{:process 1, :type :invoke, :f :cas, :value [:é [1 2N]]}
 {:process 1, :type :ok, :f :cas, :value [:é [1 2]]}
 {:process 2, :type :invoke, :f :read, :value nil}
 {:process 2, :type :ok, :f :read, :value [:é 1.0]}]
"#;

/// A history of each kind other than a register, in each of the forms.
pub const OTHER_HISTORIES: &[&str] = &[
    "0 :invoke :txn [[:append 1 1] [:r 2 nil] [:append 1 2]]\n1 :invoke :txn [[:append 2 1] [:r 1 nil]]
2 :invoke :txn [[:append 1 3]]\n2 :info :txn nil\n0 :ok :txn [[:append 1 1] [:r 2 [1]] [:append 1 2]]
1 :ok :txn [[:append 2 1] [:r 1 [1 3]]]\n",
    "{:process 0 :type :ok :value [[:w :é 1] [:r 2 nil]]}\n{:process 1 :type :ok :value [[:r :é 1] [:w :é 2] [:w 2 1]]}
{:process 0 :type :ok :value [[:r :é 1] [:r 2 1]]}\n{:process 2 :type :fail :value [[:w 2 3]]}\n",
    "INFO - 0 :invoke :add [1 1]\nINFO - 0 :ok :add [1 1]\nstop\nINFO - 1 :invoke :read [1 nil]\nINFO - 1 :ok :read [1 #{2 2}]\n",
    "0 :invoke :add 1\n0 :ok :add 1\n0 :invoke :add -2\n1 :invoke :read nil\n1 :ok :read 3\n",
    r#"[{"process":0,"type":"invoke","f":"read"},{"process":0,"type":"ok","f":"read","value":{"0":5,"1":null,"é":-1}}]"#,
    "0 :invoke :enqueue 1\n0 :ok :enqueue 1\n0 :invoke :enqueue 2\n0 :ok :enqueue 2\n2 :invoke :poll 2\n1 :invoke :drain nil
1 :ok :drain [2 1 1 3]\n",
    "0 :invoke :acquire nil\n0 :ok :acquire nil\n:nemesis :info :start nil\n1 :invoke :release [1 nil]\n",
];

pub const JSON_LINES: &str = r#"{"process": 0, "type": "invoke", "f": "write", "value": "é", "time": 10}
{"process": 1, "type": "invoke", "f": "cas", "value": ["é", 2]}
{"process": 0, "type": "ok", "f": "write", "value": "é"}
{"process": 1, "type": "info", "f": "cas"}
{"process": 2, "type": "invoke", "f": "read", "value": null}
{"process": 2, "type": "ok", "f": "read", "value": 3}
"#;

pub const FAULT_LIST: &str =
    "# By hand, é\ninstruction,function,hit,fault\n100,,,rax bit 3\n200,,,\"eax bits 1,2 after\"\n300,,,code bit 2\n";

pub const CAMPAIGN: &str = r#"vars = { WORD = "é" }

[program]
command = ["sh", "-c", '''
echo $WORD
echo done''']
n = 8
check = '''
grep -qx é
'''
"#;

pub const SERVICE: &str = r#"duration = "20s"
expect = ["availability >= 0.8"]
vars = { RATE = 50, SIZE = "64MiB" }
variants = { a.vars.RATE = 10, b = { expect = "ok > 0" } }
measures = { slow = "SELECT count(*) FROM operations" }
faultload = { every = "5s" }
nodes.db = { command = "serve", site = "eu", ready = { log = "up", timeout = "5s" } }
nodes.web = { count = 3, spare = 1, command = "serve", after = "db", site = ["eu", "us"], restart = "always" }
network = { delay = "2ms", bandwidth = "10Mbit", latency = { eu = { us = "40ms" } }, links = [{ from = "web-1", to = "db", loss = "1%" }] }
workload = { kind = "http", target = "web", port = 8080, rate = "$RATE", path = ["/", "/a"] }
sensors.queue = { port = 8080, metric = 'depth{a="1"}', every = "200ms" }
faults = [
  { kind = "kill", name = "first", target = { group = "web", where = "queue > 1", pick = "50%" }, at = "5s", for = "3s" },
  { kind = "memory", target = "db", from = "1GiB", limit = "$SIZE", over = "2s", steps = 4, after = "first" },
  { kind = "clock", target = "web-1", offset = "-1h", drift = "5%", weight = 2, for = "1s" },
  { kind = "message", target = "web", action = "error", match = { path = "/a*" }, share = "5%", random = "2s", times = 3, for = "1s" },
  { kind = "partition", target = "web", shape = "halves", when = "SELECT avg(cpu) > 0.5 FROM nodes" },
  { kind = "syscall", target = "db", calls = "write", errors = ["EIO"], path = "*.log", every = "4s", for = "1s" },
]
"#;

pub const TOXIC: &str = r#"{"name": "é", "type": "slicer", "stream": "upstream", "toxicity": 0.5, "attributes": {"average_size": 10, "size_variation": 2, "delay": 5}}"#;

pub const RULE: &str = r#"{"name": "r", "action": "error", "direction": "in", "match": {"command": "S*T"}, "peers": ["127.0.0.0/8"], "share": "10%", "delay": "1ms", "code": "ERR", "text": "no"}"#;

/// Returns a config file for `faultload proxy`. No test connects through its proxy.
pub fn proxies() -> String {
    let proxy = r#""name": "p", "listen": "127.0.0.1:0", "upstream": "127.0.0.1:1", "protocol": "redis""#;
    format!("[{{\n{proxy},\n\"toxics\": [{TOXIC}],\n\"rules\": [{RULE}]\n}}]\n")
}
