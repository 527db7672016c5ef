// A Go target for timed mode. It hashes in several goroutines, and ignores the error of its last write.
package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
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
			for round := 0; round < 100; round++ {
				for i := range own {
					own[i] = sha256.Sum256(own[i][:])
				}
			}
		}(sums[part*1000 : part*1000+1000])
	}
	group.Wait()
	random := make([]byte, 8)
	if _, err := rand.Read(random); err != nil {
		panic(err)
	}
	os.WriteFile("out", []byte(fmt.Sprintf("%x %x %v\n", sums, random, time.Now().UTC())), 0644)
}
