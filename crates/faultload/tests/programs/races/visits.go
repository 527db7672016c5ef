// Goroutines count visits. They take a lock only if an argument mends the program.
package main

import (
	"fmt"
	"os"
	"sync"
)

type counter struct {
	sync.Mutex
	visits int
}

//go:noinline
func next(count int) int {
	return count + 1
}

func (c *counter) visit(isMended bool) {
	if isMended {
		c.Lock()
		defer c.Unlock()
	}
	c.visits = next(c.visits) // RACE
}

func main() {
	var group sync.WaitGroup
	c := &counter{}
	for i := 0; i < 3; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for j := 0; j < 5; j++ {
				c.visit(len(os.Args) > 1)
			}
		}()
	}
	group.Wait()
	fmt.Println(c.visits)
}
