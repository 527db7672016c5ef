// A target with goroutines. It hashes in several of them, and ignores the error of its last write. With an argument, it
// tries that write again after two seconds.
package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"
)

func main() {
	var group sync.WaitGroup
	sums := make([][32]byte, 4000)
	for part := 0; part < 4; part++ {
		group.Add(1)
		go func(own [][32]byte) {
			defer group.Done()
			runtime.LockOSThread()
			for round := 0; round < 10; round++ {
				for i := range own {
					own[i] = sha256.Sum256(own[i][:])
				}
			}
		}(sums[part*1000 : part*1000+1000])
	}
	runtime.GC()
	group.Wait()
	random := make([]byte, 8)
	if _, err := rand.Read(random); err != nil {
		panic(err)
	}
	text := []byte(fmt.Sprintf("%x %x %v\n", sums, random, time.Now().UTC()))
	if os.WriteFile("out", text, 0644) != nil && len(os.Args) > 1 {
		time.Sleep(2 * time.Second)
		os.WriteFile("out", text, 0644)
	}
}
