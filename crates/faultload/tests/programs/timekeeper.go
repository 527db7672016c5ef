// A Go node for clock faults. Ten times a second, it prints the wall clock and the monotonic clock.
package main

import (
	"fmt"
	"time"
)

func main() {
	for start := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		now := time.Now()
		fmt.Printf("[%f, %f, 1]\n", float64(now.UnixMicro())/1e6, now.Sub(start).Seconds())
	}
}
