// Runs a loop that V8 compiles, and then compresses a file in libuv's thread pool.
const fs = require("fs");
const zlib = require("zlib");

fs.readFile("input", (error, data) => {
  if (error) throw error;
  let hash = 0;
  for (let round = 0; round < 10; round++) {
    for (let at = 0; at < data.length; at++) hash = (hash * 31 + data[at]) | 0;
  }
  zlib.gzip(data, (error, compressed) => {
    if (error) throw error;
    console.log(hash, compressed.length);
  });
});
